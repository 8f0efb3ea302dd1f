"""Keeps a gateway's usage in numbered batches, until the autoscaler has stored them.

The autoscaler stores each batch's number along with its counts, so one that it reads twice, as
after a change of leader, is counted once.
"""

from collections import deque

from serve.api.apis.api import Tokens
from serve.protocol import UsageBatch, UsageRow

_MAX_BATCHES = 60  # past these, the counts gather in one that is not reported yet


class UsageLog:
    def __init__(self) -> None:
        self._counts: dict[tuple[int, str, str, str], list[int]] = {}
        self._batches: deque[UsageBatch] = deque()
        self._last_number = 0

    @property
    def is_stored(self) -> bool:
        return not self._counts and not self._batches

    def add(self, day: int, namespace: str, service: str, key: str, tokens: Tokens) -> None:
        counts = self._counts.setdefault((day, namespace, service, key), [0, 0, 0, 0])
        for index, count in enumerate((1, *tokens)):
            counts[index] += count

    def unstored(self) -> tuple[UsageBatch, ...]:
        """Makes a batch of the latest counts, and returns all that are not stored yet."""
        if self._counts and len(self._batches) < _MAX_BATCHES:
            rows = tuple(UsageRow._make((*row, *counts)) for row, counts in self._counts.items())
            self._last_number += 1
            self._batches.append(UsageBatch(self._last_number, rows))
            self._counts = {}
        return tuple(self._batches)

    def forget_stored(self, up_to_number: int) -> None:
        while self._batches and self._batches[0].number <= up_to_number:
            self._batches.popleft()
