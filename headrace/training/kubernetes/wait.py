"""Waits for a job to end, and passes on its ranks' output."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress

from headrace.training.kubernetes.capacity import CapacityCache
from headrace.training.kubernetes.observe import (
    JobSnapshot,
    main_container_status,
    rank_of,
    read_job,
)
from headrace.training.kubernetes.reconcile import observed_state, reconcile_job
from headrace.training.lifecycle import JobState
from headrace_core.kube.client import PODS, KubeClient, KubeError
from headrace_core.kube.objects import Object, dig

log = logging.getLogger(__name__)
OnLine = Callable[[str, bytes], None]  # takes a rank's name and a line of its output
_POLL_S = 1
_SUSPENDED_POLL_S = 5  # each poll of a suspended job counts the whole cluster's GPUs
_MAX_OUTAGE_S = 600
_LOG_FLUSH_S = 10


async def wait_for_job(
    api: KubeClient,
    namespace: str,
    name: str,
    on_line: OnLine | None,
    on_state: Callable[[JobState], None],
) -> JobState:
    """Polls a job until it has finished, and returns its last state.

    It reconciles the job meanwhile, so a job that somebody waits for needs no controller.
    """
    logs = _LogFollower(api, on_line) if on_line else None
    reconciler, last_contact_s = _ClientReconciler(api), time.monotonic()
    try:
        while True:
            state = JobState()
            try:
                snapshot = await read_job(api, namespace, name)
                if logs:
                    logs.follow(snapshot)
                state, settled = await reconciler.step(snapshot)
                if state.finished and logs:
                    await logs.finish(snapshot)
                on_state(state)
                if state.finished and settled:
                    return state
                last_contact_s = time.monotonic()
            except KubeError as error:
                transient = error.status in (0, 429) or error.status >= 500
                if not transient or time.monotonic() - last_contact_s > _MAX_OUTAGE_S:
                    raise
                log.warning("%s; trying again", error)
            await asyncio.sleep(_SUSPENDED_POLL_S if state.phase == "Suspended" else _POLL_S)
    finally:
        if logs:
            logs.cancel()


class _ClientReconciler:
    """Reconciles with the user's credentials, or only observes if they may not write."""

    def __init__(self, api: KubeClient) -> None:
        self._api, self._census, self._warned = api, CapacityCache(api), False

    async def step(self, snapshot: JobSnapshot) -> tuple[JobState, bool]:
        try:
            return await reconcile_job(self._api, snapshot, self._census)
        except KubeError as error:
            if error.status != 403:
                raise
            if not self._warned:
                self._warned = True
                log.warning("cannot reconcile the job, only watch it: %s", error)
        return await observed_state(self._api, snapshot), True


async def read_logs(api: KubeClient, snapshot: JobSnapshot, on_line: OnLine) -> None:
    """Passes on the logs that exist now, rank by rank."""
    order = [role.name for role in snapshot.record.roles]
    pods = snapshot.current(snapshot.pods)
    for pod in (pods[rank] for rank in order if rank in pods):
        await _LogFollower(api, on_line).copy(pod, follow=False)


class _LogFollower:
    """Streams the logs of a job's pods, each line once."""

    def __init__(self, api: KubeClient, on_line: OnLine) -> None:
        self._api, self._on_line = api, on_line
        self._tasks: dict[str, asyncio.Task[None]] = {}  # by the pod's uid, as are the next two
        self._last_timestamp: dict[str, bytes] = {}
        self._complete: set[str] = set()

    def follow(self, snapshot: JobSnapshot) -> None:
        """Starts a stream for each pod, and restarts one that broke, as any does over days."""
        for pod in snapshot.pods:
            uid = pod["metadata"]["uid"]
            if (task := self._tasks.get(uid)) and not task.done():
                continue
            if task:
                task.result()
            if uid not in self._complete:
                self._tasks[uid] = asyncio.create_task(self.copy(pod, follow=True))

    async def finish(self, snapshot: JobSnapshot) -> None:
        """Waits for the output of the ranks that have ended."""
        self.follow(snapshot)
        uids = [pod["metadata"]["uid"] for pod in snapshot.pods if _container_is(pod, "terminated")]
        while tasks := [self._tasks[uid] for uid in uids if not self._tasks[uid].done()]:
            before = dict(self._last_timestamp)
            await asyncio.wait(tasks, timeout=_LOG_FLUSH_S)
            if all(self._last_timestamp.get(uid) == before.get(uid) for uid in uids):
                return

    def cancel(self) -> None:
        for task in self._tasks.values():
            task.cancel()

    async def copy(self, pod: Object, follow: bool) -> None:
        """Passes on a pod's log from where the last stream of it stopped."""
        if not _container_is(pod, "running") and not _container_is(pod, "terminated"):
            return
        uid, container = pod["metadata"]["uid"], dig(main_container_status(pod), "name")
        query = {"container": container, "timestamps": "true", "follow": str(follow).lower()}
        if skip_until := self._last_timestamp.get(uid, b""):
            query["sinceTime"] = skip_until.decode()
        with suppress(KubeError):  # the pod may have gone, and the job's state says so
            async for stamped in self._api.lines(f"{PODS.path_of(pod)}/log", **query):
                stamp, _, line = stamped.partition(b" ")
                if stamp > skip_until and stamp[:4].isdigit():
                    self._last_timestamp[uid] = stamp
                    self._on_line(rank_of(pod), line)
            if _container_is(pod, "terminated"):
                self._complete.add(uid)


def _container_is(pod: Object, state: str) -> bool:
    return bool(dig(main_container_status(pod), "state", state))
