"""Keeps an unexpected exception in the work for one service from reaching any other."""

import logging
from collections.abc import Container, Iterator
from contextlib import contextmanager

log = logging.getLogger(__name__)
_MAX_CAUSE_CHARS = 300


class ServiceErrors:
    """Catches exceptions by service and step, and holds each until that step succeeds again."""

    def __init__(self) -> None:
        self._errors: dict[str, dict[str, tuple[type, str]]] = {}  # by service key, then by step

    @contextmanager
    def catch(self, key: str, step: str) -> Iterator[None]:
        """Suppresses and records any exception. `step` ends the sentence "it failed to …"."""
        try:
            yield
        except Exception as error:
            self.record(key, step, error)
        else:
            self.clear(key, step)

    def record(self, key: str, step: str, error: Exception) -> None:
        """Logs an error, unless the step's last run failed with one of the same type."""
        cause = f"{type(error).__name__}: {error}"[:_MAX_CAUSE_CHARS]
        message = f"the autoscaler failed to {step}: {cause}".encode(errors="replace").decode()
        steps = self._errors.setdefault(key, {})
        # The first message stays, since one that changed would change the service's route too.
        if step not in steps or steps[step][0] is not type(error):
            steps[step] = type(error), message
            log.error("%s: %s", key, message, exc_info=error)

    def clear(self, key: str, step: str) -> None:
        if (steps := self._errors.get(key)) and steps.pop(step, None) and not steps:
            del self._errors[key]

    def failing(self, step: str) -> set[str]:
        """Returns the keys of the services for which this step failed the last time."""
        return {key for key, steps in self._errors.items() if step in steps}

    def problem(self, key: str, but: str = "") -> str:
        """Returns a service's errors in words, those of the step `but` apart, or "" for none."""
        steps = self._errors.get(key, {})
        return "; ".join(message for step, (_, message) in steps.items() if step != but)

    def retain(self, keys: Container[str]) -> None:
        """Forgets the errors of all other services."""
        self._errors = {key: steps for key, steps in self._errors.items() if key in keys}
