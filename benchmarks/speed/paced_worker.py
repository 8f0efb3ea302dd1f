"""Holds a vLLM worker that sleeps as if for a GPU, and so leaves the CPU to the request path."""

import time

from tests.testbed import vllm_worker

STEP_S = 0.02
_LETTER_TOKEN_ID = 70  # in the tiny model's vocabulary


class PacedWorker(vllm_worker.Worker):
    def sample_tokens(self, grammar):
        time.sleep(STEP_S)
        return super().sample_tokens(grammar)

    def _advance(self, request, scheduled_up_to, mask):
        if scheduled_up_to < len(request.tokens):
            return []
        request.tokens.append(_LETTER_TOKEN_ID)
        return request.tokens[-1:]
