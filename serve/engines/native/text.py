"""From tokens to text that is safe to send: whole characters, and nothing of a stop string."""

from collections.abc import Callable, Sequence

_UNFINISHED = "\ufffd"  # how a tokenizer shows the first bytes of a character
_CONTEXT_TOKENS = 4
_LONGEST_CHARACTER_TOKENS = 8


class Detokenizer:
    """Decodes each token after the ones before it, which decide spaces and split characters."""

    def __init__(self, decode: Callable[[list[int]], str], prompt: Sequence[int]) -> None:
        self._decode = decode
        self._window = list(prompt[-_CONTEXT_TOKENS:])
        self._settled = len(self._window)
        self._shown = len(decode(self._window))

    def add(self, token: int) -> str:
        self._window.append(token)
        text = self._decode(self._window)
        # Byte tokens may end one character and begin the next, so show what is whole so far.
        whole = text.rstrip(_UNFINISHED)
        if len(text) - len(whole) > _LONGEST_CHARACTER_TOKENS:
            whole = text[:-1]
        new, self._shown = whole[self._shown :], max(self._shown, len(whole))
        if new and whole == text:
            self._window = self._window[self._settled :]
            self._settled, self._shown = len(self._window), len(self._decode(self._window))
        return new


class StopStringFilter:
    """Holds back text that may turn out to be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.stopped = False

    def add(self, text: str) -> str:
        text = self._held + text
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            self.stopped, self._held = True, ""
            return text[: min(found)[1]]
        starts = (
            at for at in range(len(text)) if any(s.startswith(text[at:]) for s in self._stops)
        )
        safe = next(starts, len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
