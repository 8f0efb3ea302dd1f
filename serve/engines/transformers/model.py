"""A loaded transformers model and its tokenizer, as the batching loop uses them."""

import itertools
import re
from typing import Any

import torch
from torch import Tensor

from serve.api.errors import ApiError
from serve.engines.native.request import ChatRequest
from serve.engines.native.schedule import Limits
from serve.engines.native.sequence import Sequence, Token, Work
from serve.engines.transformers.attention import Memory, PackedBatch
from serve.engines.transformers.halves import halve
from serve.engines.transformers.sample import sample

# Byte-level vocabularies write the printable bytes as themselves and the rest from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


@torch.inference_mode()
def forward(network: Any, work: list[Work]) -> Tensor:
    """The scores after the last token of each piece of work, in float32 on the CPU."""
    tokens: list[int] = []
    positions: list[int] = []
    for sequence, length in work:
        tokens += sequence.tokens[sequence.computed : sequence.computed + length]
        positions += range(sequence.computed, sequence.computed + length)
    lasts = [end - 1 for end in itertools.accumulate(item.length for item in work)]
    logits: Tensor = network(
        input_ids=torch.tensor([tokens], device=network.device),
        position_ids=torch.tensor([positions], device=network.device),
        logits_to_keep=torch.tensor(lasts, device=network.device),
        use_cache=False,
        packed_batch=PackedBatch(work),
    ).logits[0]
    return logits.float().cpu()


class TorchModel:
    def __init__(
        self,
        network: Any,
        tokenizer: Any,
        limits: Limits,
        context_tokens: int,
        halvable: list[torch.nn.Linear],
    ) -> None:
        self._network, self._tokenizer, self._halvable = network, tokenizer, halvable
        self.limits = limits
        self.context_tokens = self.default_answer_tokens = context_tokens
        self.vocabulary_size: int = network.get_input_embeddings().num_embeddings
        self.chat = bool(tokenizer.chat_template)
        self.sampling_defaults: dict[str, Any] = network.generation_config.to_diff_dict()
        ends = network.generation_config.eos_token_id
        ends = [*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id]
        self.end_tokens = frozenset(token for token in ends if token is not None)

    def speed_up(self) -> None:
        """Takes longer than the load did, and may run beside `step`."""
        halve(self._halvable)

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
        except Exception as error:  # a template is a program, and raises what it likes
            message = f"The model's chat template refused the messages: {error}"
            raise ApiError(400, message, param="messages") from None

    def decode(self, tokens: list[int]) -> str:
        return str(
            self._tokenizer.decode(
                tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
            )
        )

    def spell(self, token: int) -> bytes:
        piece: str = self._tokenizer.convert_ids_to_tokens(token) or ""
        text: str = self._tokenizer.decode([token], clean_up_tokenization_spaces=False)
        if "\ufffd" in text:
            if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", piece):
                return bytes.fromhex(byte[1])
            if all(character in _BYTE_OF for character in piece):
                return bytes(_BYTE_OF[character] for character in piece)
        # SentencePiece drops the space in front of a token that is decoded alone.
        return (piece.replace("▁", " ") if piece.startswith("▁") else text).encode()

    def prefix_memory(self, lender: Sequence, length: int) -> Memory:
        """Views with no room to spare, so the borrower's first step makes a copy of its own."""
        return {
            layer: (keys[:, :, :length], values[:, :, :length])
            for layer, (keys, values) in lender.memory.items()
        }

    @torch.inference_mode()
    def step(self, work: list[Work]) -> list[Token | None]:
        rows = zip(forward(self._network, work), work, strict=True)
        return [sample(row, item.sequence) if item.yields_token else None for row, item in rows]
