"""Runs a replica as one rank of a multi-node gang.

Rank 0, the leader, serves the requests; the followers only run vLLM's workers. vLLM does not detect
a lost rank: its leader hangs, and its followers live on. So the leader and each follower poll one
another. They load once all have the same weights, and when one is lost, all exit. The kubelet then
restarts them in place, where their GPUs and weights still are.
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
from serve.replica.replica import Replica
from serve.replica.settings import ReplicaSettings

log = logging.getLogger(__name__)
_LEADER = 0
_POLL_S = 0.25
_RENDEZVOUS_POLL_S = 0.05
_POLL_TIMEOUT = aiohttp.ClientTimeout(total=2)
_STALLED_AFTER_S = 3  # without an answer from a peer
_LOST_AFTER_S = 20  # longer than a peer pauses while it loads the model


class RankState(ProtocolModel):
    """What a rank reports to its peers at GET /rank."""

    boot: str  # a random id of this process, by which a restart is detected
    phase: Phase
    weights_digest: str
    cause: str
    members: tuple[str, ...]  # the boot ids, by rank, of the gang that it has joined


class GangReplica(Replica):
    """Extends a replica so that it loads, drains and fails together with its peers."""

    def __init__(
        self, engine: Engine, settings: ReplicaSettings, rank: int, urls: Sequence[str]
    ) -> None:
        super().__init__(engine, settings)
        self._rank = rank
        self._is_leader = rank == _LEADER
        self._boot_id = secrets.token_hex(8)
        if self._is_leader:
            self._peer_urls = {peer: url for peer, url in enumerate(urls) if peer != _LEADER}
        else:
            self._peer_urls = {_LEADER: urls[_LEADER]}
        self._members: tuple[str, ...] = ()  # empty until the gang is complete
        self._peer_states: dict[int, RankState] = {}  # of the peers that answered their last poll
        self._last_answer_s: dict[int, float] = {}
        self._stop: asyncio.Event

    def rank_state(self) -> RankState:
        status = super().status()
        return RankState(
            boot=self._boot_id,
            phase=self.phase,
            weights_digest=status.weights_digest,
            cause=status.cause,
            members=self._members,
        )

    def status(self) -> ReplicaStatus:
        """Returns the replica's status, which is stalled while any peer does not answer."""
        status = super().status()
        if self._members and max(map(self._unreachable_for_s, self._peer_urls)) > _STALLED_AFTER_S:
            return status.model_copy(update={"stalled": True})
        return status

    async def run(self, stop: asyncio.Event) -> None:
        self._stop = stop
        await super().run(stop)

    async def _start_and_monitor(self) -> None:
        # A peer that restarts may have another address.
        connector = aiohttp.TCPConnector(limit=0, use_dns_cache=False)
        async with aiohttp.ClientSession(connector=connector, timeout=_POLL_TIMEOUT) as session:
            tasks = [asyncio.create_task(super()._start_and_monitor())]
            for peer in self._peer_urls:
                tasks.append(asyncio.create_task(self._monitor_peer(session, peer)))
            try:
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                done.pop().result()
            finally:
                for task in tasks:
                    task.cancel()

    async def _load(self, folder: Path) -> None:
        log.info("rank %d waits for the other ranks of its gang", self._rank)
        self._timer.begin("waiting_s")  # a peer may be waiting for a node
        while not (members := self._rendezvous()):
            await asyncio.sleep(_RENDEZVOUS_POLL_S)
        self._timer.begin("load_s")
        self._members = members
        log.info("the gang is complete")
        await super()._load(folder)

    def _rendezvous(self) -> tuple[str, ...]:
        """Returns the boot ids of the gang once it is complete, and until then an empty tuple.

        The leader chooses the members, so that no rank joins a process that is about to exit.
        """
        for peer, state in self._peer_states.items():
            if state.weights_digest not in ("", self._weights.digest) and not state.members:
                raise HeadraceError(
                    f"rank {peer} has other weights than rank {self._rank}: "
                    "they changed during the pull; upload each version to a path of its own"
                )
        if not self._is_leader:
            leader = self._peer_states.get(_LEADER)
            return leader.members if leader and self._boot_id in leader.members else ()
        members = [self._boot_id]
        for peer in self._peer_urls:
            follower = self._peer_states.get(peer)
            if not follower or follower.phase != "loading" or follower.members:
                return ()
            members.append(follower.boot)
        return tuple(members)

    async def _monitor_peer(self, session: aiohttp.ClientSession, peer: int) -> None:
        """Polls a peer, and raises once it has failed, restarted or been lost.

        It returns only on a follower that is draining, when its leader has exited.
        """
        while True:
            refused = await self._poll_peer(session, peer)
            if self._members:
                state = self._peer_states.get(peer)
                if state and state.phase == "failed":
                    raise HeadraceError(f"rank {peer} failed: {state.cause}")
                restarted = state is not None and state.boot != self._members[peer]
                if refused or restarted or self._unreachable_for_s(peer) > _LOST_AFTER_S:
                    if not self._is_leader and self._stop.is_set():
                        return
                    raise HeadraceError(f"rank {peer} was lost, so the gang starts again")
                if self._is_leader and state and state.phase == "draining":
                    self._stop.set()
            await asyncio.sleep(_POLL_S)

    async def _poll_peer(self, session: aiohttp.ClientSession, peer: int) -> bool:
        """Updates a peer's state. Returns True if it refused the connection, and so has exited."""
        try:
            async with session.get(f"{self._peer_urls[peer]}/rank") as response:
                self._peer_states[peer] = RankState.model_validate_json(await response.read())
            self._last_answer_s[peer] = time.monotonic()
            return False
        except (aiohttp.ClientError, TimeoutError, ValidationError) as error:
            self._peer_states.pop(peer, None)
            return isinstance(getattr(error, "os_error", None), ConnectionRefusedError)

    def _unreachable_for_s(self, peer: int) -> float:
        return time.monotonic() - self._last_answer_s[peer]

    async def _drain_after(self, stop: asyncio.Event) -> None:
        await super()._drain_after(stop)
        # A follower works on the leader's requests, so it stays until the leader has exited.
        if not self._is_leader and self._members:
            await asyncio.sleep(self.settings.drain_timeout_s)
