"""The job controller: steers every job of the cluster, whether or not somebody waits for it."""

import asyncio
import logging
import math
import time

from headrace.training.kubernetes.capacity import CapacityCache
from headrace.training.kubernetes.observe import JOBS, NoSuchJob, read_job
from headrace.training.kubernetes.reconcile import reconcile_job
from headrace.training.record import JOB_LABEL, RECORD_LABEL
from headrace_core.errors import HeadraceError
from headrace_core.kube.client import CONFIG_MAPS, PODS, KubeClient
from headrace_core.kube.informer import Informer
from headrace_core.kube.objects import Object, dig

log = logging.getLogger(__name__)
_TICK_S = 0.2
_EVERY_S = 3  # deadlines, back-offs and free GPUs come unannounced
_MOST_AT_ONCE = 16
_LEAST_KEEP_S = 15  # for whoever waits to read its code and its last output
_LONGEST_PASS_S = 120


class JobController:
    def __init__(self, api: KubeClient) -> None:
        self._api, self._census = api, CapacityCache(api)
        self._touched: set[str] = set()
        touch = self._touched.add
        self._records = Informer(api, CONFIG_MAPS, _owner, touch, None, labelSelector=RECORD_LABEL)
        self._pods = Informer(api, PODS, _owner, touch, None, labelSelector=JOB_LABEL)
        self._due_s: dict[str, float] = {}
        self._said: dict[str, str] = {}
        self._busy: set[str] = set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for mirror in (self._records, self._pods):
                tasks.create_task(mirror.run())
            while True:
                for key in self._take_due(time.time()):
                    self._busy.add(key)
                    tasks.create_task(self._look(key))
                await asyncio.sleep(_TICK_S)

    def _take_due(self, now_s: float) -> list[str]:
        for key in self._touched - self._busy:
            self._touched.discard(key)
            if key in self._records.groups:
                self._due_s[key] = 0
            else:
                self._due_s.pop(key, None)
                self._said.pop(key, None)
        due = [
            key for key, due_s in self._due_s.items() if due_s <= now_s and key not in self._busy
        ]
        return sorted(due, key=self._due_s.__getitem__)[: _MOST_AT_ONCE - len(self._busy)]

    async def _look(self, key: str) -> None:
        self._due_s[key], words = time.time() + _EVERY_S, "removed"
        try:
            async with asyncio.timeout(_LONGEST_PASS_S):
                words = await self._step(key)
        except NoSuchJob:
            pass
        except Exception as error:  # whatever one job's objects hold, the others must go on
            words = f"cannot be steered: {error}"
            if not isinstance(error, HeadraceError) and self._said.get(key) != words:
                log.exception("%s", key)
        finally:
            self._busy.discard(key)
        if self._said.get(key) != words:
            self._said[key] = words
            log.info("%s: %s", key, words)

    async def _step(self, key: str) -> str:
        snapshot = await read_job(self._api, *key.split("/"))
        state, settled = await reconcile_job(self._api, snapshot, self._census)
        keep_s = snapshot.record.policy.keep_s
        if settled:
            self._due_s[key] = (
                math.inf if keep_s is None else (state.ended_s or 0) + max(keep_s, _LEAST_KEEP_S)
            )
            if self._due_s[key] <= time.time():
                self._due_s[key] = time.time() + _EVERY_S
                for job in snapshot.jobs:
                    await self._api.delete(JOBS.path_of(job))
                await self._api.delete(CONFIG_MAPS.path_of(snapshot.config_map))
        return f"{state.phase}{': ' * bool(state.message)}{state.message}"


def _owner(item: Object) -> str:
    return f"{item['metadata']['namespace']}/{dig(item, 'metadata', 'labels', JOB_LABEL)}"
