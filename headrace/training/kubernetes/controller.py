"""Runs the job controller, which reconciles every job of the cluster, waited for or not."""

import asyncio
import logging
import time

from headrace.training.kubernetes.capacity import CapacityCache
from headrace.training.kubernetes.observe import JOBS, JobSnapshot, NoSuchJob, read_job
from headrace.training.kubernetes.reconcile import reconcile_job
from headrace.training.lifecycle import JobState
from headrace.training.record import JOB_LABEL, RECORD_LABEL
from headrace_core.backoff import Backoff
from headrace_core.kube.client import CONFIG_MAPS, PODS, KubeClient
from headrace_core.kube.informer import Informer
from headrace_core.kube.objects import Object, dig
from headrace_core.kube.workqueue import WorkQueue

log = logging.getLogger(__name__)
_RESYNC_S = 3  # no event announces a deadline, the end of a back-off, or free GPUs
_RETRY = Backoff(first_s=1, max_s=_RESYNC_S)
_WORKERS = 16
_MIN_TTL_S = 15  # lets a waiting command read the exit code and the last output
_RECONCILE_TIMEOUT_S = 120


class JobController:
    """Watches jobs' records and pods, and reconciles a job whenever one of them changes."""

    def __init__(self, api: KubeClient) -> None:
        self._api, self._capacity = api, CapacityCache(api)
        self._queue = WorkQueue(_RETRY)
        enqueue = self._queue.add
        self._informers = [
            Informer(api, CONFIG_MAPS, _job_key, enqueue, None, labelSelector=RECORD_LABEL),
            Informer(api, PODS, _job_key, enqueue, None, labelSelector=JOB_LABEL),
        ]
        self._last_logged: dict[str, str] = {}

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for informer in self._informers:
                tasks.create_task(informer.run())
            await self._queue.run(self._reconcile, _WORKERS)

    async def _reconcile(self, key: str) -> float | None:
        """Makes one pass over a job, and returns after how long it needs the next."""
        async with asyncio.timeout(_RECONCILE_TIMEOUT_S):
            try:
                snapshot = await read_job(self._api, *key.split("/"))
            except NoSuchJob:
                if self._last_logged.pop(key, None):
                    log.info("%s: removed", key)
                return None
            state, cleaned_up = await reconcile_job(self._api, snapshot, self._capacity)
            self._log_change(key, state)
            return await self._expire(snapshot, state) if cleaned_up else _RESYNC_S

    async def _expire(self, snapshot: JobSnapshot, state: JobState) -> float | None:
        """Deletes a finished job once its TTL is over. Until then, returns the time left."""
        if (ttl_s := snapshot.record.policy.keep_s) is None:
            return None
        left_s = (state.ended_s or 0) + max(ttl_s, _MIN_TTL_S) - time.time()
        if left_s > 0:
            return left_s
        for job in snapshot.jobs:
            await self._api.delete(JOBS.path_of(job))
        await self._api.delete(CONFIG_MAPS.path_of(snapshot.config_map))
        return None

    def _log_change(self, key: str, state: JobState) -> None:
        summary = f"{state.phase}: {state.message}" if state.message else state.phase
        if self._last_logged.get(key) != summary:
            self._last_logged[key] = summary
            log.info("%s: %s", key, summary)


def _job_key(item: Object) -> str:
    return f"{item['metadata']['namespace']}/{dig(item, 'metadata', 'labels', JOB_LABEL)}"
