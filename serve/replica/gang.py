"""A replica that is one rank of a gang. Rank 0 serves; the others only lend their GPUs.

vLLM notices the loss of neither kind: its leader hangs, and its followers live on. So the leader
and each follower poll one another. They load once all have the same weights, and when one goes,
all exit; the kubelet starts them again in place, where their GPUs and weights still are.
"""

import asyncio
import logging
import secrets
import time
from collections.abc import Sequence
from pathlib import Path

import aiohttp
from pydantic import ValidationError

from headrace_core.errors import HeadraceError
from serve.engines.engine import Engine
from serve.protocol import Phase, ProtocolModel, ReplicaStatus
from serve.replica.replica import Replica, ReplicaSettings

log = logging.getLogger(__name__)
_POLL_S = 0.25
_TIMEOUT = aiohttp.ClientTimeout(total=2)
_SUSPECT_SILENCE_S = 3
_LOST_SILENCE_S = 20  # outlasts the pauses of a load


class RankState(ProtocolModel):
    boot: str
    phase: Phase
    weights_digest: str
    cause: str
    members: tuple[str, ...]  # the boots, by rank, of the gang that it has joined


class GangReplica(Replica):
    def __init__(
        self, engine: Engine, settings: ReplicaSettings, number: int, urls: Sequence[str]
    ) -> None:
        super().__init__(engine, settings)
        self._number, self._boot = number, secrets.token_hex(8)
        self._peers = {0: urls[0]} if number else dict(list(enumerate(urls))[1:])
        self._members: tuple[str, ...] = ()
        self._seen: dict[int, RankState] = {}
        self._heard_s: dict[int, float] = {}
        self._stop: asyncio.Event

    def state(self) -> RankState:
        status = super().status()
        return RankState(
            boot=self._boot,
            phase=self.phase,
            weights_digest=status.weights_digest,
            cause=status.cause,
            members=self._members,
        )

    def status(self) -> ReplicaStatus:
        status = super().status()
        suspect = self._members and self._silence_s(*self._peers) > _SUSPECT_SILENCE_S
        return status.model_copy(update={"stalled": True}) if suspect else status

    async def live(self, stop: asyncio.Event) -> None:
        self._stop = stop
        await super().live(stop)

    async def _start_and_watch(self) -> None:
        # A peer that starts again may have another address.
        connector = aiohttp.TCPConnector(limit=0, use_dns_cache=False)
        async with aiohttp.ClientSession(connector=connector, timeout=_TIMEOUT) as session:
            parts = [super()._start_and_watch(), *(self._follow(session, n) for n in self._peers)]
            tasks = [asyncio.create_task(part) for part in parts]
            try:
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                done.pop().result()
            finally:
                for task in tasks:
                    task.cancel()

    async def _load(self, folder: Path) -> None:
        log.info("rank %d waits for the rest of its gang", self._number)
        while not (members := self._gang()):
            await asyncio.sleep(_POLL_S / 5)
        self._members = members
        log.info("the gang is whole")
        await super()._load(folder)

    def _gang(self) -> tuple[str, ...]:
        """The leader chooses the members, so that none pairs with a process about to exit."""
        own = self.state()
        for number, peer in self._seen.items():
            if peer.weights_digest not in ("", own.weights_digest) and not peer.members:
                raise HeadraceError(
                    f"rank {number} has other weights than rank {self._number}: "
                    "they changed during the pull; upload each version to a path of its own"
                )
        if self._number:
            offered = self._seen[0].members if self._seen else ()
            return offered if self._boot in offered else ()
        free = {n: s.boot for n, s in self._seen.items() if s.phase == "loading" and not s.members}
        whole = free.keys() == self._peers.keys()
        return (self._boot, *(free[number] for number in self._peers)) if whole else ()

    async def _follow(self, session: aiohttp.ClientSession, number: int) -> None:
        """Returns when a follower that was told to stop has seen its leader out."""
        while True:
            gone = await self._ask(session, number)
            if self._members:
                peer = self._seen.get(number)
                gone |= self._silence_s(number) > _LOST_SILENCE_S
                if peer and peer.phase == "failed":
                    raise HeadraceError(f"rank {number} failed: {peer.cause}")
                if gone or (peer and peer.boot != self._members[number]):
                    if self._number and self._stop.is_set():
                        return
                    raise HeadraceError(f"rank {number} was lost, so the gang starts again")
                if peer and peer.phase == "draining" and not self._number:
                    self._stop.set()
            await asyncio.sleep(_POLL_S)

    async def _ask(self, session: aiohttp.ClientSession, number: int) -> bool:
        """Whether its process is known to be gone."""
        try:
            async with session.get(f"{self._peers[number]}/rank") as response:
                self._seen[number] = RankState.model_validate_json(await response.read())
            self._heard_s[number] = time.monotonic()
            return False
        except (aiohttp.ClientError, TimeoutError, ValidationError) as error:
            self._seen.pop(number, None)
            return isinstance(getattr(error, "os_error", None), ConnectionRefusedError)

    def _silence_s(self, *numbers: int) -> float:
        return time.monotonic() - min(self._heard_s[number] for number in numbers)

    async def _drain_after(self, stop: asyncio.Event) -> None:
        await super()._drain_after(stop)
        if self._number and self._members:  # the requests that it works on are the leader's
            await asyncio.sleep(self.settings.drain_timeout_s)
