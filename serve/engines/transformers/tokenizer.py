"""Adapts a transformers tokenizer and its chat template, for generation and for embeddings."""

import re
from typing import Any

import orjson

from serve.api.errors import ApiError
from serve.engines.native.detokenizer import INCOMPLETE_CHARACTER
from serve.engines.native.request import ChatMessage, ChatRequest
from serve.engines.native.schedule import SchedulerLimits
from serve.engines.native.validation import Json
from serve.engines.transformers.tools import takes_tools

# Byte-level vocabularies write the printable bytes as themselves and the others from U+0100 on.
_PRINTABLE_BYTES = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHER_BYTES = [byte for byte in range(256) if byte not in _PRINTABLE_BYTES]
_BYTE_OF_CHARACTER = {chr(byte): byte for byte in _PRINTABLE_BYTES} | {
    chr(256 + index): byte for index, byte in enumerate(_OTHER_BYTES)
}


class TokenizingModel:
    """Implements `TextModel`. A subclass runs the network."""

    def __init__(
        self, network: Any, tokenizer: Any, limits: SchedulerLimits, context_tokens: int
    ) -> None:
        self._network = network
        self._tokenizer = tokenizer
        self.limits = limits
        self.context_tokens = context_tokens
        self.vocabulary_size: int = network.get_input_embeddings().num_embeddings
        self.chat = bool(tokenizer.chat_template)
        self._takes_tools = takes_tools(tokenizer)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens))

    def encode_chat(self, request: ChatRequest) -> list[int]:
        if not self._takes_tools:
            _refuse_tools(request)
        messages = [_template_message(m, index) for index, m in enumerate(request.messages)]
        # These are arguments of the renderer, and would let a caller bring a template to run.
        if reserved := {"chat_template", "tools"}.intersection(request.chat_template_kwargs):
            param = "chat_template_kwargs"
            raise ApiError(400, f"{param} cannot set {reserved.pop()}.", param=param)
        try:
            text = self._tokenizer.apply_chat_template(
                messages,
                tools=[tool.model_dump() for tool in request.tools] or None,
                tokenize=False,
                add_generation_prompt=request.add_generation_prompt,
                continue_final_message=request.continue_final_message,
                **request.chat_template_kwargs,
            )
            return self.encode(text, request.add_special_tokens)
        except Exception as error:  # a template is a program, and may raise anything
            message = f"The model's chat template refused the messages: {error}"
            raise ApiError(400, message, param="messages") from None

    def decode(self, tokens: list[int], skip_special_tokens: bool = True) -> str:
        return str(
            self._tokenizer.decode(
                tokens, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False
            )
        )

    def token_strings(self, tokens: list[int]) -> list[str]:
        return list(self._tokenizer.convert_ids_to_tokens(tokens))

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


def _refuse_tools(request: ChatRequest) -> None:
    """Rejects the tools and past calls that a template without tools would silently leave out."""
    has_tools = request.tools and request.tool_choice != "none"
    if has_tools or any(message.tool_calls for message in request.messages):
        message = (
            "This model's chat template takes no tools. Give it one that does with "
            "--chat-template, or serve it with the vllm engine and its --tool-call-parser."
        )
        param = "tools" if has_tools else "messages"
        raise ApiError(400, message, param=param, code="unsupported_parameter")


def _template_message(message: ChatMessage, index: int) -> Json:
    """Returns a message as templates expect it, with each call's arguments as an object."""
    fields = message.model_dump(exclude_none=True, exclude={"tool_calls"})
    if message.role == "developer":
        fields["role"] = "system"
    for call in message.tool_calls or ():
        try:
            arguments = orjson.loads(call.function.arguments)
        except orjson.JSONDecodeError as error:
            param = f"messages[{index}].tool_calls"
            reason = f"{param} has arguments that are not JSON: {error}"
            raise ApiError(400, reason, param=param) from None
        function = {"name": call.function.name, "arguments": arguments}
        fields.setdefault("tool_calls", []).append(
            {"id": call.id, "type": call.type, "function": function}
        )
    return fields
