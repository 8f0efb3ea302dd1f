"""Tries a store again within a time budget, and reports what is being waited for."""

import os
import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from headrace_core.backoff import Backoff
from headrace_core.errors import BadInput, HeadraceError
from headrace_core.units import parse_duration
from serve.weights.source import StoreBusy, StoreSwitchedOff, StoreUnreachable

PATIENCE_VARIABLE = "HEADRACE_PULL_PATIENCE"
DEFAULT_PATIENCE_S = 600.0  # twice the window of the Hub's rate limit
# An address that has never answered is more likely wrong than away.
FIRST_CONTACT_PATIENCE_S = 10.0
BACKOFF = Backoff(first_s=0.2, max_s=5)
_REPORT_INTERVAL_S = 0.5

T = TypeVar("T")


class PullStopped(HeadraceError):
    """Ends the other threads of a pull after one has failed."""

    def __init__(self) -> None:
        super().__init__("the pull was stopped")


@dataclass(frozen=True)
class Wait:
    """Why a pull is waiting for its store, and for how long."""

    cause: str
    waited_s: float
    retry_in_s: float

    def __str__(self) -> str:
        return (
            f"waiting for the store for {self.waited_s:.0f} s, "
            f"next try in {self.retry_in_s:.0f} s: {self.cause}"
        )


# Is called all through a wait, and with None at its end. It may raise to stop the pull.
OnWait = Callable[[Wait | None], None]


def ignore_wait(wait: Wait | None) -> None:
    """Is the `OnWait` of a caller that shows no waits."""


def retry_delay_s(failures: int, asked_s: float, left_s: float, jitter: float) -> float | None:
    """Returns how long to wait before the next try, or None if the budget allows none.

    `asked_s` is the wait that the store asked for. `jitter`, from 0 to 1, spreads the threads.
    """
    if left_s <= 0 or asked_s > left_s:
        return None
    return min(left_s, asked_s + BACKOFF.delay_s(failures) * (1 + jitter) / 2)


class Retries:
    """Holds what the requests of one pull share: the budget, a Retry-After, and the report."""

    def __init__(self, on_wait: OnWait = ignore_wait) -> None:
        self.patience_s = DEFAULT_PATIENCE_S
        self.first_contact_patience_s = FIRST_CONTACT_PATIENCE_S
        if text := os.environ.get(PATIENCE_VARIABLE):
            try:
                self.patience_s = self.first_contact_patience_s = parse_duration(text)
            except BadInput as error:
                raise BadInput(f"{PATIENCE_VARIABLE}: {error}") from None
        self.paused_until_s = 0.0  # no request starts before this time
        self._on_wait = on_wait
        self._waits: dict[Attempts, Wait] = {}
        self._lock = threading.Lock()

    def call(
        self,
        request: Callable[[], T],
        stop: threading.Event | None = None,
        *,
        first_contact: bool = False,
    ) -> T:
        """Calls `request` until the store answers it, or the budget is spent."""
        with self.attempts(stop, first_contact=first_contact) as attempts:
            while True:
                try:
                    return request()
                except StoreUnreachable as error:
                    attempts.wait_after(error)

    @contextmanager
    def attempts(
        self, stop: threading.Event | None = None, *, first_contact: bool = False
    ) -> Iterator["Attempts"]:
        """Yields the count of one request's failures, for a request that can succeed in part."""
        attempts = Attempts(self, stop or threading.Event(), first_contact)
        try:
            attempts.sleep_until(0)
            yield attempts
        finally:
            attempts.note_progress()

    def pause_until(self, time_s: float) -> None:
        with self._lock:
            self.paused_until_s = max(self.paused_until_s, time_s)

    def report(self, attempts: "Attempts", wait: Wait | None) -> None:
        """Records one request's wait, or its end, and reports the oldest wait of all."""
        with self._lock:
            if wait:
                self._waits[attempts] = wait
            else:
                self._waits.pop(attempts, None)
            self._on_wait(next(iter(self._waits.values()), None))


class Attempts:
    """Counts the failures of one request since it last made progress, and waits between them."""

    def __init__(self, retries: Retries, stop: threading.Event, first_contact: bool) -> None:
        self._retries, self._stop = retries, stop
        self._patience_s = retries.first_contact_patience_s if first_contact else retries.patience_s
        self._failures = 0
        self._failing_since_s = 0.0
        self._cause = ""

    def note_progress(self) -> None:
        """Ends the wait, and gives the next failure a whole budget."""
        if self._failures:
            self._failures = 0
            self._retries.report(self, None)

    def wait_after(self, error: StoreUnreachable) -> None:
        """Returns when the next try is due. Raises with the error's text if there is to be none."""
        if isinstance(error, StoreSwitchedOff):
            raise error
        now_s, asked_s = time.monotonic(), 0.0
        if not self._failures:
            self._failing_since_s = now_s
        self._failures += 1
        self._cause = str(error)
        if isinstance(error, StoreBusy):
            self._patience_s, asked_s = self._retries.patience_s, error.retry_after_s
        waited_s = now_s - self._failing_since_s
        left_s = self._patience_s - waited_s
        delay_s = retry_delay_s(self._failures, asked_s, left_s, random.random())
        if delay_s is None:
            asked = f", and it asks for {asked_s:.0f} s more" if asked_s else ""
            raise StoreUnreachable(
                f"{error} (gave up after {waited_s:.0f} s{asked}; "
                f"{PATIENCE_VARIABLE} sets how long to wait)"
            ) from None
        self._retries.pause_until(now_s + asked_s)
        self.sleep_until(now_s + delay_s)

    def sleep_until(self, due_s: float) -> None:
        """Sleeps until this time, and through any pause that the store has asked for."""
        while (left_s := max(due_s, self._retries.paused_until_s) - time.monotonic()) > 0:
            if self._failures:
                waited_s = time.monotonic() - self._failing_since_s
                self._retries.report(self, Wait(self._cause, waited_s, left_s))
            if self._stop.wait(min(left_s, _REPORT_INTERVAL_S)):
                raise PullStopped
