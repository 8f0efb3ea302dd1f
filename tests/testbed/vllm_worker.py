"""Takes the place of vLLM's GPU worker, so that the official package runs on a CPU.

HTTP, chat templates, scheduling, aborts, metrics and shutdown stay vLLM's own. Tokens are the
real model's, always greedy, computed by transformers one request at a time. An adapter is merged
into a copy of the model.
An embedding is the last token's hidden state.
"""

import copy
import json
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file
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
    network: object
    cache: object = None
    seen: int = 0


class Worker(WorkerBase):
    def init_device(self):
        self.requests, self.adapted = {}, {}

    def load_model(self, **_):
        folder, options = self.model_config.model, {"dtype": torch.float32}
        if self.load_config.load_format == "gguf":
            file = Path(self.model_config.model_weights)
            folder, options["gguf_file"] = file.parent, file.name
        self.network = AutoModelForCausalLM.from_pretrained(folder, **options).eval()

    @torch.no_grad()
    def add_lora(self, request):
        folder = Path(request.lora_path)
        config = json.loads((folder / "adapter_config.json").read_text())
        tensors = load_file(folder / "adapter_model.safetensors")
        network = self.adapted[request.lora_int_id] = copy.deepcopy(self.network)
        for name, weight in network.named_parameters():
            stem = f"base_model.model.{name.removesuffix('.weight')}"
            if f"{stem}.lora_A.weight" in tensors:
                change = tensors[f"{stem}.lora_B.weight"] @ tensors[f"{stem}.lora_A.weight"]
                weight += change * config["lora_alpha"] / config["r"]
        return True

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
        return ("embed",) if self.model_config.runner_type == "pooling" else ("generate",)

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
            adapter = new.lora_request
            network = self.adapted[adapter.lora_int_id] if adapter else self.network
            self.requests[new.req_id] = Request(list(new.prompt_token_ids), network)
            computed[new.req_id] = new.num_computed_tokens
        self.scheduled = {
            id: computed[id] + count for id, count in step.num_scheduled_tokens.items()
        }
        if self.model_config.runner_type == "pooling":
            embeddings = [self._embed(self.requests[id], end) for id, end in self.scheduled.items()]
            return self._output(sampled_token_ids=[], pooler_output=embeddings)
        return None if self.scheduled else self._output(sampled_token_ids=[])

    def sample_tokens(self, grammar):
        masks = (
            dict(zip(grammar.structured_output_request_ids, grammar.grammar_bitmask, strict=False))
            if grammar
            else {}
        )
        tokens = [
            self._advance(self.requests[id], end, masks.get(id))
            for id, end in self.scheduled.items()
        ]
        return self._output(sampled_token_ids=tokens)

    def _output(self, **results):
        ids = list(self.scheduled)
        return ModelRunnerOutput(
            req_ids=ids, req_id_to_index={id: i for i, id in enumerate(ids)}, **results
        )

    @torch.inference_mode()
    def _embed(self, request, scheduled_up_to):
        if scheduled_up_to < len(request.tokens):
            return None
        return self.network.base_model(torch.tensor([request.tokens])).last_hidden_state[0, -1]

    @torch.inference_mode()
    def _advance(self, request, scheduled_up_to, mask):
        if scheduled_up_to < len(request.tokens):
            return []
        unseen = torch.tensor([request.tokens[request.seen :]])
        output = request.network(unseen, past_key_values=request.cache, logits_to_keep=1)
        request.cache, request.seen = output.past_key_values, len(request.tokens)
        scores = output.logits[0, -1]
        if mask is not None:  # a bit for each token that the grammar allows
            allowed = torch.from_numpy(mask)[:, None] >> torch.arange(32) & 1
            scores[allowed.flatten()[: len(scores)] == 0] = -torch.inf
        request.tokens.append(int(scores.argmax()))
        return request.tokens[-1:]
