"""Runs one service's passes when they are due, as tasks, so that a slow one holds up no other."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import nullcontext

from autoscaler.fleets.interface import ServiceState
from autoscaler.fleets.kubernetes.cache import ServiceSnapshot
from autoscaler.fleets.kubernetes.reconcile import Reconciler
from autoscaler.revisions import ServiceDecision
from headrace_core.kube.client import KubeError

log = logging.getLogger(__name__)
_RETRY_S = 2


class Worker:
    """It exists only on the leader. Its first pass waits for one of `first_passes`.

    It calls `look_again` when a pass ends and another is due, which needs a fresh state.
    """

    def __init__(
        self,
        reconciler: Reconciler,
        first_passes: asyncio.Semaphore,
        look_again: Callable[[], None],
    ) -> None:
        self.due = True
        self.size: int | None = None  # by the last decision
        self._reconciler, self._look_again = reconciler, look_again
        self._gate: asyncio.Semaphore | nullcontext[None] = first_passes
        self._latest: tuple[ServiceSnapshot, ServiceState | None, ServiceDecision]
        self._counts: list[int] = []
        self._task: asyncio.Task[None] | None = None
        self._complaint = ""

    def steer(
        self, entry: ServiceSnapshot, state: ServiceState | None, sizing: ServiceDecision
    ) -> None:
        self._latest, self.size = (entry, state, sizing), sizing.whole.replicas
        # A decision's reason changes every second, and is only written along with its count.
        if (counts := [decision.replicas for decision in sizing if decision]) != self._counts:
            self._counts, self.due = counts, True
        if self.due and (not self._task or self._task.done()):
            self._task = asyncio.create_task(self._attempt())

    def stop(self) -> None:
        if self._task:
            self._task.cancel()

    async def _attempt(self) -> None:
        try:
            async with self._gate:
                self.due = False
                await self._reconciler.run(*self._latest)
            self._gate, self._complaint = nullcontext(), ""
        except Exception as error:
            self.due = True
            if str(error) != self._complaint:
                self._complaint, key = str(error), self._latest[0].key
                log.warning("%s: %s", key, error, exc_info=not isinstance(error, KubeError))
            await asyncio.sleep(_RETRY_S)
        if self.due:
            self._look_again()
