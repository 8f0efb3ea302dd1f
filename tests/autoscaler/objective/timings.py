"""Builds the timings that an engine with an exactly linear step time would report."""

from autoscaler.policy.objective.step_time import StepTime
from serve.protocol import RequestTiming

ENGINE = StepTime(fixed_s=0.02, sequence_s=0.0002, prefill_token_s=0.0001, context_token_s=0)


def timing(batch=1, prompt=500, output=200, others_prefill=0, engine=ENGINE, context=0, **fields):
    step_s = engine.fixed_s + batch * (engine.sequence_s + context * engine.context_token_s)
    prefill = prompt - fields.get("cached_tokens", 0)
    first_token_s = step_s * (1 + min(1, batch - 1) / 2) + prefill * engine.prefill_token_s
    decode_s = step_s * (output - 1) + others_prefill * engine.prefill_token_s
    values = {
        "ended_s": 0,
        "queued_s": 0,
        "first_token_s": first_token_s,
        "total_s": first_token_s + decode_s,
        "prompt_tokens": prompt,
        "cached_tokens": 0,
        "output_tokens": output,
        "batch": batch,
        "prefill_before_tokens": prefill,
        "prefill_after_tokens": others_prefill,
    }
    return RequestTiming(**values | fields)
