"""Runs one pod as a kubelet does: starts, probes, restarts and stops it, and reports its status."""

import asyncio
import subprocess
from contextlib import suppress
from datetime import UTC, datetime

import aiohttp

from tests.testbed.node.container import CannotStart, local_process

_RETRY_START_S = 1
_CRASH_LOOP_BACKOFF_S = 10


class Pod:
    def __init__(self, api, session, manifest, ip, folder):
        self.manifest, self.ip = manifest, ip
        self.deleted = asyncio.Event()
        self.ready = False
        self._api, self._session = api, session
        metadata = manifest["metadata"]
        self._path = f"/api/v1/namespaces/{metadata['namespace']}/pods/{metadata['name']}"
        self._folder = folder / metadata["namespace"] / metadata["name"]
        self._container = manifest["spec"]["containers"][0]
        self._ready_changed_at = _now()
        self._status = {
            "name": self._container["name"],
            "image": self._container["image"],
            "imageID": "",
            "restartCount": 0,
        }

    def port(self, name_or_number):
        by_name = {port.get("name"): port["containerPort"] for port in self._container["ports"]}
        return by_name.get(name_or_number, name_or_number)

    async def run(self):
        """Keeps the container running until the pod is deleted, and then removes the pod."""
        while not self.deleted.is_set():
            try:
                command, env = await local_process(self._api, self.manifest, self.ip, self._folder)
            except CannotStart as error:
                await self._report("Pending", error.state)
                await self._pause(_RETRY_START_S)
                continue
            terminated = await self._run_container(command, env)
            await self._report("Running", terminated)
            self._status["lastState"] = terminated
            if self._status["restartCount"]:  # the first restart is immediate
                await self._report("Running", {"waiting": {"reason": "CrashLoopBackOff"}})
                await self._pause(_CRASH_LOOP_BACKOFF_S)
            self._status["restartCount"] += 1
        same_pod = {"uid": self.manifest["metadata"]["uid"]}
        options = {"gracePeriodSeconds": 0, "preconditions": same_pod}
        await self._api.request("DELETE", self._path, options)

    async def _run_container(self, command, env):
        """Runs the process until it exits or the pod is deleted, and returns its last state."""
        with (self._folder / "log").open("a") as log:
            process = await asyncio.create_subprocess_exec(
                *command,
                env=env,
                cwd=self._folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        started = {"startedAt": _now()}
        self._status["containerID"] = f"pid://{process.pid}"
        async with asyncio.TaskGroup() as tasks:
            probing = tasks.create_task(self._probe_readiness({"running": started}))
            stopping = tasks.create_task(self._stop_when_deleted(process))
            code = await process.wait()
            probing.cancel()
            stopping.cancel()
        self._set_ready(False)
        message = self._folder / self._container["terminationMessagePath"].lstrip("/")
        return {
            "terminated": started
            | {
                "finishedAt": _now(),
                "exitCode": code if code >= 0 else 128 - code,
                "message": message.read_text() if message.exists() else "",
            }
        }

    async def _stop_when_deleted(self, process):
        await self.deleted.wait()
        with suppress(ProcessLookupError):
            process.terminate()
            await asyncio.sleep(self.manifest["spec"]["terminationGracePeriodSeconds"])
            process.kill()

    async def _probe_readiness(self, state):
        probe = self._container.get("readinessProbe")
        self._set_ready(probe is None)
        await self._report("Running", state)
        failures = 0
        while probe:
            passed = await self._passes(probe)
            failures = 0 if passed else failures + 1
            if passed != self.ready and (passed or failures >= probe["failureThreshold"]):
                self._set_ready(passed)
                await self._report("Running", state)
            await asyncio.sleep(probe["periodSeconds"])

    async def _passes(self, probe):
        url = f"http://{self.ip}:{self.port(probe['httpGet']['port'])}{probe['httpGet']['path']}"
        try:
            async with asyncio.timeout(probe["timeoutSeconds"]), self._session.get(url) as response:
                return response.ok
        except (aiohttp.ClientError, TimeoutError):
            return False

    def _set_ready(self, ready):
        if ready != self.ready:
            self.ready, self._ready_changed_at = ready, _now()

    async def _report(self, phase, state):
        created_at = self.manifest["metadata"]["creationTimestamp"]
        ready = {"status": str(self.ready), "lastTransitionTime": self._ready_changed_at}
        status = {
            "phase": phase,
            "podIP": self.ip,
            "conditions": [
                {"type": "PodScheduled", "status": "True", "lastTransitionTime": created_at},
                {"type": "Ready", **ready},
            ],
            "containerStatuses": [self._status | {"ready": self.ready, "state": state}],
        }
        await self._api.request("PATCH", f"{self._path}/status", {"status": status})

    async def _pause(self, seconds):
        with suppress(TimeoutError):
            await asyncio.wait_for(self.deleted.wait(), seconds)


def _now():
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
