"""The event loop: arrivals, replicas' steps, and a decision each second."""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from autoscaler.load import traffic_between
from autoscaler.policy.observation import Decision, Observation
from autoscaler.replica_plan import ReplicaInfo, plan_replicas
from loadtest.results import FleetSample, Outcome, Run
from loadtest.simulator.prefixes import BYTES_PER_TOKEN, affinities_of
from loadtest.simulator.replica import ModelledReplica, RunningRequest
from loadtest.workload import ScheduledRequest, Workload
from manifests.spec import ServiceSpec
from serve.engines.profile import LatencyProfile
from serve.gateway.fair_queue import QueuedRequest
from serve.gateway.queue import DEFAULT_MAX_WAITING, QueueFull, ServiceQueue
from serve.protocol import Endpoint, LoadReport, ReplicaStatus, Route

Decider = Callable[[Observation, float], Decision]


@dataclass(frozen=True)
class Setup:
    service: ServiceSpec
    profile: LatencyProfile
    start_s: float
    initial_replicas: int | None = None  # ready at time zero; default: the minimum
    max_waiting: int = DEFAULT_MAX_WAITING


def simulate(
    setup: Setup,
    workload: Workload,
    decide: Decider,
    label: str = "",
    give_up: Callable[[Run], bool] | None = None,
) -> Run:
    """`give_up` is asked each second, so that a search can drop a run that is already lost."""
    return _Simulation(setup, decide, label).play(workload, give_up)


def _nothing() -> None:
    pass


class _Simulation:
    def __init__(self, setup: Setup, decide: Decider, label: str) -> None:
        scaling = setup.service.scaling
        self._setup, self._decide = setup, decide
        self._run = Run(label, target=scaling.target if scaling.metric == "concurrency" else None)
        self._ids = map(str, itertools.count())
        self._size = (
            scaling.min_replicas if setup.initial_replicas is None else setup.initial_replicas
        )
        self._replicas: dict[str, ModelledReplica] = {}
        self._starting: deque[ModelledReplica] = deque()
        self._ready: dict[str, Endpoint] = {}
        self._events: list[tuple[float, str]] = []  # a heap; those out of date are skipped
        self._blocks = self._cached_blocks = 0
        self._refused: deque[QueuedRequest] = deque()
        self._longest_tokens = min(setup.profile.context_tokens, setup.profile.memory_tokens)
        self._unfinished: dict[RunningRequest, None] = {}  # oldest first
        self._queue = ServiceQueue(self._route(), 0, setup.max_waiting)
        self._start(self._size, -setup.start_s)
        self._welcome(0)
        self._queue = ServiceQueue(self._route(), 0, setup.max_waiting)  # these are not new
        self._report = LoadReport("", 0, {})

    def play(self, workload: Workload, give_up: Callable[[Run], bool] | None) -> Run:
        events, arrivals = self._events, iter(workload.requests)
        arrival, tick_s = next(arrivals, None), 1.0
        self._sample(0, "")
        while True:
            if self._refused:
                self._put_back_refused()
            arrival_s = arrival.at_s if arrival else math.inf
            if events and events[0][0] <= arrival_s and events[0][0] <= tick_s:
                self._step(*heapq.heappop(events))
            elif arrival and arrival_s <= tick_s:
                self._arrive(arrival)
                arrival = next(arrivals, None)
            else:
                self._tick(tick_s)
                self._run.interrupted = bool(give_up and give_up(self._run))
                done = not arrival and not self._unfinished and tick_s >= workload.duration_s
                if done or self._run.interrupted:
                    self._run.duration_s = tick_s
                    return self._run
                tick_s += 1

    def _arrive(self, request: ScheduledRequest) -> None:
        job = RunningRequest(request, ticket := QueuedRequest(0, _nothing))
        if request.prompt_tokens + request.output_tokens > self._longest_tokens:
            return self._fail(job, request.at_s, "HTTP 400: longer than the context")
        if request.blocks and self._setup.service.by_prefix:
            ticket.prefix_hashes, ticket.streams = affinities_of(request), True
            ticket.size_bytes = request.prompt_tokens * BYTES_PER_TOKEN
        ticket.wake = partial(self._deliver, job)
        try:
            self._queue.enqueue(ticket, request.at_s)
        except QueueFull:
            return self._fail(job, request.at_s, "HTTP 429: the queue is full")
        self._unfinished[job] = None
        return None

    def _deliver(self, job: RunningRequest) -> None:
        backend = job.ticket.backend
        assert backend
        replica = self._replicas[backend.endpoint.id]
        due_s = replica.next_s
        if not replica.admit(job, job.ticket.bound_s):
            # A saturated engine refuses all until it finishes a request, which ends this pause.
            # The retries in between would be most of the simulator's work.
            backend.paused_until_s = math.inf
            self._refused.append(job.ticket)
        elif replica.next_s != due_s:
            heapq.heappush(self._events, (replica.next_s, replica.id))

    def _put_back_refused(self) -> None:
        while self._refused:
            ticket = self._refused.popleft()
            self._queue.requeue(ticket, ticket.bound_s)

    def _step(self, now_s: float, id: str) -> None:
        replica = self._replicas.get(id)
        if not replica or replica.next_s != now_s:
            return
        finished = replica.advance()
        if replica.jobs:
            heapq.heappush(self._events, (replica.next_s, id))
        elif replica.draining:
            del self._replicas[id]
        for job in finished:
            del self._unfinished[job]
            self._queue.release(job.ticket, now_s, completed=True)
            job.ticket.wake = _nothing  # the cycle would wait for the garbage collector
            at_s, prompt_tokens, output_tokens, blocks = job.request
            if blocks:
                self._blocks += len(blocks)
                self._cached_blocks += job.cached_blocks
                self._run.prefix_hit_rate = self._cached_blocks / self._blocks
            # A request past its timeout is counted as failed, but is left to run to its end.
            failure = "HTTP 504: timed out" if now_s - at_s > self._setup.service.timeout_s else ""
            times = job.first_token_at_s - at_s, now_s - at_s
            self._run.outcomes.append(Outcome(at_s, prompt_tokens, output_tokens, *times, failure))

    def _tick(self, now_s: float) -> None:
        queue, service = self._queue, self._setup.service
        if self._welcome(now_s):
            queue.update(self._route(), now_s)
        if queue.waiting:
            self._expire(now_s)
            queue.dispatch(now_s)
        self._put_back_refused()
        before, self._report = self._report, LoadReport("", now_s, {"": queue.load(now_s)})
        traffic = traffic_between(before, self._report)[""]
        seen = Observation(
            service.scaling, traffic, self._size, len(self._ready), self._setup.start_s
        )
        size, reason = self._decide(seen, now_s)
        changed, self._size = size != self._size, size
        if changed:
            self._resize(now_s)
        self._sample(now_s, reason if changed else "")

    def _expire(self, now_s: float) -> None:
        oldest_s = now_s - self._setup.service.timeout_s
        late = itertools.takewhile(lambda job: job.request.at_s < oldest_s, self._unfinished)
        for job in [job for job in late if job.ticket.waiting]:
            del self._unfinished[job]
            self._queue.release(job.ticket, now_s, completed=False)
            self._fail(job, now_s, "HTTP 504: timed out")

    def _resize(self, now_s: float) -> None:
        def seen(replica: ModelledReplica) -> ReplicaInfo:
            ready = replica.id in self._ready
            status = ReplicaStatus(phase="ready" if ready else "loading", running=replica.jobs)
            return ReplicaInfo(replica.id, "", "", status, now_s - replica.born_s)

        live = [seen(replica) for replica in self._replicas.values() if not replica.draining]
        plan = plan_replicas(live, "", self._size, room=self._size)
        for replica in (self._replicas[drained.id] for drained in plan.drain):
            replica.draining = True
            if not self._ready.pop(replica.id, None):
                self._starting.remove(replica)
            if not replica.jobs:
                del self._replicas[replica.id]
        self._start(plan.start, now_s)
        self._queue.update(self._route(), now_s)
        self._put_back_refused()

    def _start(self, count: int, now_s: float) -> None:
        for id in itertools.islice(self._ids, count):
            replica = ModelledReplica(id, self._setup.profile, now_s, now_s + self._setup.start_s)
            self._replicas[id] = replica
            self._starting.append(replica)

    def _welcome(self, now_s: float) -> bool:
        before, capacity = len(self._ready), self._setup.profile.max_sequences
        while self._starting and self._starting[0].ready_s <= now_s:
            id = self._starting.popleft().id
            self._ready[id] = Endpoint(id=id, url="", revision="", capacity=capacity)
        return len(self._ready) > before

    def _route(self) -> Route:
        service = self._setup.service
        return Route(
            namespace=service.namespace,
            name=service.name,
            served_name=service.served_name,
            target=service.scaling.target,
            hard_limit=service.container_concurrency,
            endpoints=tuple(self._ready.values()),
            starting=len(self._starting),
        )

    def _fail(self, job: RunningRequest, now_s: float, failure: str) -> None:
        at_s, prompt_tokens = job.request[:2]
        self._run.outcomes.append(Outcome(at_s, prompt_tokens, 0, None, now_s - at_s, failure))

    def _sample(self, now_s: float, reason: str) -> None:
        counts = len(self._ready), len(self._replicas), self._size
        self._run.samples.append(
            FleetSample(now_s, *counts, self._queue.running, self._queue.waiting, reason)
        )
