"""Turns tokens into text that is safe to stream: whole characters, and no part of a stop string."""

from collections.abc import Callable, Sequence

INCOMPLETE_CHARACTER = "\ufffd"  # how a tokenizer decodes the first bytes of a character
_CONTEXT_TOKENS = 4
_MAX_TOKENS_PER_CHARACTER = 8


class Detokenizer:
    """Decodes a sequence incrementally.

    Each token is decoded in a window with those just before it, since they decide its leading
    space and may hold the first bytes of its character.
    """

    def __init__(self, decode: Callable[[list[int]], str], prompt: Sequence[int]) -> None:
        self._decode = decode
        self._start_window(list(prompt[-_CONTEXT_TOKENS:]))

    def add(self, token: int) -> str:
        """Returns the text that this token completes, which may be empty."""
        self._window.append(token)
        text = self._decode(self._window)
        # A byte token may end one character and begin the next, so emit what is complete so far.
        complete_text = text.rstrip(INCOMPLETE_CHARACTER)
        if len(text) - len(complete_text) > _MAX_TOKENS_PER_CHARACTER:  # they will never complete
            complete_text = text[:-1]
        new_text = complete_text[self._emitted_characters :]
        self._emitted_characters += len(new_text)
        if new_text and complete_text == text:
            self._start_window(self._window[self._context_tokens :])
        return new_text

    def _start_window(self, context: list[int]) -> None:
        self._window = context
        self._context_tokens = len(context)
        self._emitted_characters = len(self._decode(context))


class StopStringFilter:
    """Cuts text at the first stop string, and buffers text that may be the start of one."""

    def __init__(self, stop_strings: Sequence[str]) -> None:
        self._stop_strings = stop_strings
        self._buffer = ""
        self.matched: str | None = None  # the stop string that has ended the text

    @property
    def stopped(self) -> bool:
        return self.matched is not None

    def add(self, text: str) -> str:
        """Returns the text that is now safe to send."""
        text = self._buffer + text
        matches = []
        for stop in self._stop_strings:
            if (start := text.find(stop)) >= 0:
                matches.append((start + len(stop), start))
        if matches:
            end, start = min(matches)  # the one that ends first
            self.matched, self._buffer = text[start:end], ""
            return text[:start]
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stop_strings):
                self._buffer = text[start:]
                return text[:start]
        self._buffer = ""
        return text

    def flush(self) -> str:
        """Returns the buffered text, for when the sequence has ended."""
        text, self._buffer = self._buffer, ""
        return text
