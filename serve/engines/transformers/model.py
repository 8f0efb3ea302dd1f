"""Adapts a loaded transformers model and its tokenizer to the batching loop."""

from typing import Any

import torch
from torch import Tensor

from serve.api.errors import ApiError
from serve.engines.native.model import SampledToken, ToolParser
from serve.engines.native.request import ChatRequest, GenerationRequest
from serve.engines.native.schedule import ScheduledSequence, SchedulerLimits, Sequence
from serve.engines.transformers.attention import KvCache, PackedBatch
from serve.engines.transformers.grammar import GrammarCompiler
from serve.engines.transformers.sample import sample
from serve.engines.transformers.tokenizer import TokenizingModel
from serve.engines.transformers.tools import ForcedCallParser, FreeCallParser, find_call_format


@torch.inference_mode()
def forward(network: Any, batch: list[ScheduledSequence]) -> Tensor:
    """Runs one packed forward pass, and returns each sequence's last logits, in float32 on CPU."""
    tokens: list[int] = []
    positions: list[int] = []
    last_indices = []
    for item in batch:
        start = item.sequence.num_computed_tokens
        tokens += item.token_ids
        positions += range(start, start + item.num_tokens)
        last_indices.append(len(tokens) - 1)
    logits: Tensor = network(
        input_ids=torch.tensor([tokens], device=network.device),
        position_ids=torch.tensor([positions], device=network.device),
        logits_to_keep=torch.tensor(last_indices, device=network.device),
        use_cache=False,
        packed_batch=PackedBatch(batch),
    ).logits[0]
    return logits.float().cpu()


class TorchModel(TokenizingModel):
    """Implements `LanguageModel` with a transformers model that uses packed attention."""

    def __init__(
        self, network: Any, tokenizer: Any, limits: SchedulerLimits, context_tokens: int
    ) -> None:
        super().__init__(network, tokenizer, limits, context_tokens)
        self.default_max_tokens = context_tokens
        self.sampling_defaults: dict[str, Any] = network.generation_config.to_diff_dict()
        eos_ids = network.generation_config.eos_token_id
        if not isinstance(eos_ids, list):
            eos_ids = [eos_ids]
        self.stop_token_ids = frozenset(
            token for token in (*eos_ids, tokenizer.eos_token_id) if token is not None
        )
        self._grammars = GrammarCompiler(tokenizer, self.vocabulary_size, self.stop_token_ids)
        self.call_format = None
        if self._takes_tools:
            self.call_format = find_call_format(tokenizer, self.stop_token_ids)

    def constrain(self, request: GenerationRequest, sequences: list[Sequence]) -> None:
        grammar = self._grammars.compile(request)
        for sequence in sequences:
            sequence.grammar = grammar.copy()

    def tool_parser(self, request: ChatRequest) -> ToolParser:
        if request.forced_functions:
            return ForcedCallParser()
        if not self.call_format:
            message = (
                "This engine cannot parse this model's tool calls. Set tool_choice to required or "
                "to a function, or serve the model with the vllm engine and its --tool-call-parser."
            )
            raise ApiError(400, message, param="tool_choice", code="unsupported_parameter")
        tools = [tool.model_dump() for tool in request.tools]
        return FreeCallParser(self.call_format, tools, request.parallel_tool_calls)

    def reuse_prefix(self, prefix_source: Sequence, num_tokens: int) -> KvCache:
        """Returns views of the source's KV cache.

        They have no free slots, so the first write to them makes a copy.
        """
        return {
            layer: (keys[:, :, :num_tokens], values[:, :, :num_tokens])
            for layer, (keys, values) in prefix_source.kv_cache.items()
        }

    @torch.inference_mode()
    def step(self, batch: list[ScheduledSequence]) -> list[SampledToken | None]:
        return [
            sample(logits, item.sequence) if item.samples_token else None
            for logits, item in zip(forward(self._network, batch), batch, strict=True)
        ]
