"""Takes the place of vLLM's GPU worker, so that the official package runs on a CPU.

HTTP, chat templates, scheduling, aborts, metrics and shutdown stay vLLM's own. Tokens are the
real model's, always greedy, computed by transformers one request at a time.
"""

from dataclasses import dataclass

import torch
from transformers import AutoModelForCausalLM
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.kv_cache_interface import FullAttentionSpec
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.worker_base import (
    CompilationTimes,
    WorkerBase,
    get_supported_kv_cache_layouts,
)


@dataclass
class Request:
    tokens: list
    cache: object = None
    seen: int = 0


class Worker(WorkerBase):
    def init_device(self):
        self.requests = {}

    def load_model(self, **_):
        folder = self.model_config.model
        self.network = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()

    def get_kv_cache_spec(self):
        block_size = self.cache_config.block_size
        spec = FullAttentionSpec(
            block_size=block_size, num_kv_heads=1, head_size=64, dtype=torch.bfloat16
        )
        return {"layer": spec}

    def get_supported_kv_cache_layouts(self):
        backends = [AttentionBackendEnum.CPU_ATTN.get_class()]
        return [layout.name for layout in get_supported_kv_cache_layouts(backends)]

    def determine_available_memory(self):
        return 16 << 20

    def compile_or_warm_up_model(self):
        return CompilationTimes(0.0, 0.0)

    def get_supported_tasks(self):
        return ("generate",)

    def initialize_from_config(self, config):
        pass

    def reset_encoder_cache(self):
        pass

    def sleep(self, level=1):
        pass

    def wake_up(self, tags=None):
        pass

    def execute_model(self, step):
        for id in step.finished_req_ids:
            self.requests.pop(id, None)
        known = step.scheduled_cached_reqs
        computed = dict(zip(known.req_ids, known.num_computed_tokens, strict=True))
        for new in step.scheduled_new_reqs:
            self.requests[new.req_id] = Request(list(new.prompt_token_ids))
            computed[new.req_id] = new.num_computed_tokens
        ids = list(step.num_scheduled_tokens)
        self.output = ModelRunnerOutput(
            req_ids=ids,
            req_id_to_index={id: index for index, id in enumerate(ids)},
            sampled_token_ids=[
                self._advance(self.requests[id], computed[id] + step.num_scheduled_tokens[id])
                for id in ids
            ],
        )
        return None if ids else self.output

    def sample_tokens(self, grammar):
        return self.output

    @torch.inference_mode()
    def _advance(self, request, scheduled_up_to):
        if scheduled_up_to < len(request.tokens):
            return []
        unseen = torch.tensor([request.tokens[request.seen :]])
        output = self.network(unseen, past_key_values=request.cache, logits_to_keep=1)
        request.cache, request.seen = output.past_key_values, len(request.tokens)
        request.tokens.append(int(output.logits[0, -1].argmax()))
        return request.tokens[-1:]
