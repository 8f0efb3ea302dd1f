"""Adapts a loaded transformers model and its tokenizer to the batching loop."""

import re
from typing import Any

import torch
from torch import Tensor

from serve.api.errors import ApiError
from serve.engines.native.batcher import SampledToken
from serve.engines.native.detokenizer import INCOMPLETE_CHARACTER
from serve.engines.native.request import ChatRequest
from serve.engines.native.schedule import ScheduledSequence, SchedulerLimits, Sequence
from serve.engines.transformers.attention import KvCache, PackedBatch
from serve.engines.transformers.sample import sample

# Byte-level vocabularies write the printable bytes as themselves and the others from U+0100 on.
_PRINTABLE_BYTES = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHER_BYTES = [byte for byte in range(256) if byte not in _PRINTABLE_BYTES]
_BYTE_OF_CHARACTER = {chr(byte): byte for byte in _PRINTABLE_BYTES} | {
    chr(256 + index): byte for index, byte in enumerate(_OTHER_BYTES)
}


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


class TorchModel:
    """Implements `LanguageModel` with a transformers model that uses packed attention."""

    def __init__(
        self, network: Any, tokenizer: Any, limits: SchedulerLimits, context_tokens: int
    ) -> None:
        self._network = network
        self._tokenizer = tokenizer
        self.limits = limits
        self.context_tokens = self.default_max_tokens = context_tokens
        self.vocabulary_size: int = network.get_input_embeddings().num_embeddings
        self.chat = bool(tokenizer.chat_template)
        self.sampling_defaults: dict[str, Any] = network.generation_config.to_diff_dict()
        eos_ids = network.generation_config.eos_token_id
        if not isinstance(eos_ids, list):
            eos_ids = [eos_ids]
        self.stop_token_ids = frozenset(
            token for token in (*eos_ids, tokenizer.eos_token_id) if token is not None
        )

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text))

    def encode_chat(self, request: ChatRequest) -> list[int]:
        messages = [
            message.model_dump(exclude_none=True)
            | {"role": "system" if message.role == "developer" else message.role}
            for message in request.messages
        ]
        # These are arguments of the renderer, and would let a caller bring a template to run.
        if reserved := {"chat_template", "tools"}.intersection(request.chat_template_kwargs):
            param = "chat_template_kwargs"
            raise ApiError(400, f"{param} cannot set {reserved.pop()}.", param=param)
        try:
            text = self._tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=request.add_generation_prompt,
                continue_final_message=request.continue_final_message,
                **request.chat_template_kwargs,
            )
            return list(self._tokenizer.encode(text, add_special_tokens=False))
        except Exception as error:  # a template is a program, and may raise anything
            message = f"The model's chat template refused the messages: {error}"
            raise ApiError(400, message, param="messages") from None

    def decode(self, tokens: list[int]) -> str:
        return str(
            self._tokenizer.decode(
                tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
            )
        )

    def token_bytes(self, token: int) -> bytes:
        piece: str = self._tokenizer.convert_ids_to_tokens(token) or ""
        text: str = self._tokenizer.decode([token], clean_up_tokenization_spaces=False)
        if INCOMPLETE_CHARACTER in text:
            if byte_fallback := re.fullmatch(r"<0x([0-9A-F]{2})>", piece):
                return bytes.fromhex(byte_fallback[1])
            if all(character in _BYTE_OF_CHARACTER for character in piece):
                return bytes(_BYTE_OF_CHARACTER[character] for character in piece)
        if piece.startswith("▁"):  # SentencePiece drops this space when a token is decoded alone
            return piece.replace("▁", " ").encode()
        return text.encode()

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
