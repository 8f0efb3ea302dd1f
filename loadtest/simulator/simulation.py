"""Runs the simulator's event loop: arrivals, replicas' progress, and a decision each second."""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial

from autoscaler.learnt_target import LearntTarget
from autoscaler.load import traffic_between
from autoscaler.policy.decision import Decision
from autoscaler.policy.objective.attainment import describe_unreachable
from autoscaler.policy.observation import Observation, Traffic
from autoscaler.pool.reasons import explain_preemption
from autoscaler.pool.service_grant import NO_LIMIT, ServiceGrant
from autoscaler.routes import build_routes
from autoscaler.scaler import RevisionScaler
from loadtest.results import FleetSample, Outcome, Run
from loadtest.simulator.fleet import REVISION, SimulatedFleet
from loadtest.simulator.prefixes import BYTES_PER_TOKEN, prefix_hashes_of
from loadtest.simulator.replica import SimulatedRequest
from loadtest.workload import ScheduledRequest, Workload
from manifests.spec import ServiceSpec
from serve.engines.profile import LatencyProfile
from serve.gateway.fair_queue import QueuedRequest
from serve.gateway.queue import DEFAULT_MAX_WAITING, QueueFull, ServiceQueue
from serve.protocol import LoadReport, Route

# A policy to compare Headrace's with. It is given an observation and the time.
Baseline = Callable[[Observation, float], Decision]
_TIMED_OUT = "HTTP 504: timed out"
_TIMED_OUT_FOR_GPUS = "HTTP 504: timed out for lack of GPUs"


@dataclass(frozen=True)
class SimulationSetup:
    """The service to simulate, and how its replicas and its gateway behave."""

    service: ServiceSpec
    profile: LatencyProfile
    start_s: float  # how long a replica takes to start
    initial_replicas: int | None = None  # ready at time zero; default: the minimum
    max_waiting: int = DEFAULT_MAX_WAITING
    # What Headrace assumes for `start_s` until it has seen a start; default: the true value.
    assumed_start_s: float | None = None

    @property
    def initial_size(self) -> int:
        if self.initial_replicas is None:
            return self.service.scaling.min_replicas
        return self.initial_replicas


def simulate(
    setup: SimulationSetup,
    workload: Workload,
    baseline: Baseline | None = None,
    label: str = "",
    should_stop: Callable[[Run], bool] | None = None,
) -> Run:
    """Runs a workload to its end, scaled by Headrace or else by `baseline`.

    `should_stop` is called each second, so that a search can abandon a run that cannot win.
    """
    simulation = Simulation(setup, baseline, label)
    simulation.schedule(workload.requests)
    run = simulation.run
    while True:
        simulation.step()
        run.interrupted = should_stop is not None and should_stop(run)
        if run.interrupted or (simulation.idle and simulation.now_s >= workload.duration_s):
            return simulation.finish()


class Simulation:
    """Simulates one gateway, one autoscaler and one service's replicas, a second at a time.

    Between steps a caller may add load, stall a replica, restart the autoscaler, or clear
    `metrics_available` to make the gateway's counters unreadable.
    """

    def __init__(
        self, setup: SimulationSetup, baseline: Baseline | None = None, label: str = ""
    ) -> None:
        scaling = setup.service.scaling
        # The question is how the service would scale, even if its manifest has stopped it for now.
        service = replace(setup.service, stopped=False)
        self.now_s: float = 0
        self.metrics_available = True
        has_fixed_target = scaling.metric == "concurrency" and (baseline or not scaling.objective)
        self.run = Run(label, target=scaling.target if has_fixed_target else None)
        self.fleet = SimulatedFleet(service, setup.profile, setup.start_s, setup.initial_size)
        self._setup, self._baseline = setup, baseline
        self._scaler = self._new_scaler()
        self._queue = ServiceQueue(self._route(), 0, setup.max_waiting)
        self._last_report: LoadReport | None = LoadReport("", 0, {})
        self._arrivals: deque[ScheduledRequest] = deque()
        self._events: list[tuple[float, str]] = []  # a heap of (time, replica id); some are stale
        self._unfinished: dict[SimulatedRequest, None] = {}  # an ordered set, oldest first
        self._refused: deque[QueuedRequest] = deque()  # by a replica whose KV cache was full
        self._max_request_tokens = min(setup.profile.context_tokens, setup.profile.memory_tokens)
        self._concurrency_limit = min(
            setup.profile.max_sequences, service.container_concurrency or math.inf
        )
        self._clients = self._busy_clients = 0
        self._next_request: Callable[[float], ScheduledRequest] | None = None
        self._blocks = self._cached_blocks = 0
        self._lacks_gpus = False
        self._sample("")

    @property
    def idle(self) -> bool:
        """Returns whether every request that was scheduled or sent has its outcome."""
        return not self._arrivals and not self._unfinished

    @property
    def learnt_target(self) -> LearntTarget | None:
        """Returns the autoscaler's learning, if the service has a latency objective."""
        return self._scaler.learnt_target

    @property
    def start_s(self) -> float:
        """Returns how long the autoscaler expects a start to take."""
        return self._setup.start_s if self._baseline else self._scaler.start_s

    def finish(self) -> Run:
        """Returns the run, with the warnings that the autoscaler has at its end."""
        target = self.learnt_target
        if target and any(target.learner.unreachable):
            self.run.warnings.append(describe_unreachable(target.learner.unreachable))
        return self.run

    def schedule(self, requests: Iterable[ScheduledRequest]) -> None:
        """Adds open-loop arrivals, in order of time, none before `now_s` or an earlier one."""
        self._arrivals.extend(requests)

    def set_clients(self, count: int, next_request: Callable[[float], ScheduledRequest]) -> None:
        """Runs `count` closed-loop clients, each of which sends a request when its last one ends.

        `next_request` makes the request for a given time. Surplus clients finish theirs first.
        """
        self._clients, self._next_request = count, next_request

    def stall(self, replica_id: str) -> None:
        """Makes a replica stop all progress for good, and report at once that it has stalled."""
        self.fleet.replicas[replica_id].stalled = True
        self._update_route()

    def restart_autoscaler(self) -> None:
        """Makes Headrace forget all that it has not stored. The replicas and the gateway run on."""
        if self.learnt_target:
            self.fleet.learnt = self.learnt_target.stored
        self._scaler, self._last_report = self._new_scaler(), None

    def step(self) -> FleetSample:
        """Simulates the next second with GPUs to spare, and returns its sample."""
        return self.reconcile(self.advance())

    def advance(self) -> Decision:
        """Simulates the next second, and returns the decision at its end. `reconcile` follows."""
        events, arrivals, end_s = self._events, self._arrivals, self.now_s + 1.0
        self._send_from_idle_clients(self.now_s)
        while True:
            if self._refused:
                self._requeue_refused()
            arrival_s = arrivals[0].at_s if arrivals else math.inf
            if events and events[0][0] <= arrival_s and events[0][0] <= end_s:
                self._advance_replica(*heapq.heappop(events))
            elif arrival_s <= end_s:
                self._arrive(arrivals.popleft(), closed_loop=False)
            else:
                break
        self.now_s = self.run.duration_s = end_s
        if self.fleet.finish_starts(self.now_s):
            self._update_route()
        if self._queue.waiting:
            self._time_out_waiting()
            self._queue.dispatch(self.now_s)
        self._requeue_refused()
        return self._decide(self._read_traffic())

    def reconcile(self, decision: Decision, grant: ServiceGrant = NO_LIMIT) -> FleetSample:
        """Carries a decision out, as far as the pool's grant allows, and returns the sample."""
        fleet, resized = self.fleet, decision.replicas != self.fleet.size
        self._lacks_gpus = grant.waiting > 0
        granted = grant.revisions[REVISION].replicas if grant.revisions else 0
        if resized or grant.preemptions or fleet.live_count < granted:
            fleet.resize(decision.replicas, grant, self.now_s)
            self._update_route()
            self._requeue_refused()
        if grant.preemptions:
            self._sample("; ".join(map(explain_preemption, grant.preemptions)))
        else:
            self._sample(decision.reason if resized else "")
        return self.run.samples[-1]

    # The request path.

    def _send_from_idle_clients(self, now_s: float) -> None:
        """Sends one request for each idle client. One that is rejected retries at the next call."""
        if self._next_request:
            for _ in range(self._clients - self._busy_clients):
                self._arrive(self._next_request(now_s), closed_loop=True)

    def _arrive(self, scheduled: ScheduledRequest, *, closed_loop: bool) -> None:
        if scheduled.prompt_tokens + scheduled.output_tokens > self._max_request_tokens:
            self._fail(scheduled, scheduled.at_s, "HTTP 400: longer than the context")
            return
        queued = QueuedRequest(0, _do_nothing)
        if scheduled.blocks and self._setup.service.by_prefix:
            queued.prefix_hashes, queued.streams = prefix_hashes_of(scheduled), True
            queued.size_bytes = scheduled.prompt_tokens * BYTES_PER_TOKEN
        request = SimulatedRequest(scheduled, queued, closed_loop)
        queued.wake = partial(self._send_to_replica, request)
        try:
            self._queue.enqueue(queued, scheduled.at_s)
        except QueueFull:
            self._fail(scheduled, scheduled.at_s, "HTTP 429: the queue is full")
            return
        self._unfinished[request] = None
        if closed_loop:
            self._busy_clients += 1

    def _send_to_replica(self, request: SimulatedRequest) -> None:
        backend = request.queued.backend
        if not backend:  # it found the queue full, and `enqueue` is about to say so
            return
        replica = self.fleet.replicas[backend.endpoint.id]
        known_event_s = replica.next_event_s
        if not replica.admit(request, request.queued.bound_s):
            # A full engine refuses every request until it finishes one, which ends this pause.
            # The gateway's retries in between would be most of the simulator's work.
            backend.paused_until_s = math.inf
            self._refused.append(request.queued)
        elif replica.next_event_s != known_event_s:
            heapq.heappush(self._events, (replica.next_event_s, replica.id))

    def _requeue_refused(self) -> None:
        while self._refused:
            queued = self._refused.popleft()
            self._queue.requeue(queued, queued.bound_s)

    def _advance_replica(self, now_s: float, replica_id: str) -> None:
        replica = self.fleet.replicas.get(replica_id)
        if not replica or replica.next_event_s != now_s or replica.stalled:
            return
        finished = replica.advance()
        if replica.running:
            heapq.heappush(self._events, (replica.next_event_s, replica_id))
        else:
            self.fleet.remove_if_drained(replica)
        for request in finished:
            self._complete(request, now_s)
        if finished and self._clients:
            self._send_from_idle_clients(now_s)

    def _complete(self, request: SimulatedRequest, now_s: float) -> None:
        self._release(request, now_s, completed=True)
        scheduled = request.scheduled
        if scheduled.blocks:
            self._blocks += len(scheduled.blocks)
            self._cached_blocks += request.cached_blocks
            self.run.prefix_hit_rate = self._cached_blocks / self._blocks
        total_s = now_s - scheduled.at_s
        # A request that passes its timeout on a replica runs to its end, and counts as failed.
        if timed_out := total_s > self._setup.service.timeout_s:
            self._queue.count_failure(request.queued)
        outcome = Outcome(
            at_s=scheduled.at_s,
            prompt_tokens=scheduled.prompt_tokens,
            output_tokens=scheduled.output_tokens,
            first_token_s=request.first_token_at_s - scheduled.at_s,
            total_s=total_s,
            failure=_TIMED_OUT if timed_out else "",
        )
        self.run.outcomes.append(outcome)

    def _time_out_waiting(self) -> None:
        oldest_s = self.now_s - self._setup.service.timeout_s
        overdue = itertools.takewhile(lambda r: r.scheduled.at_s < oldest_s, self._unfinished)
        for request in [request for request in overdue if request.queued.waiting]:
            self._release(request, self.now_s, completed=False)
            failure = _TIMED_OUT_FOR_GPUS if self._lacks_gpus else _TIMED_OUT
            self._fail(request.scheduled, self.now_s, failure)

    def _release(self, request: SimulatedRequest, now_s: float, *, completed: bool) -> None:
        del self._unfinished[request]
        self._queue.release(request.queued, now_s, completed=completed)
        request.queued.wake = _do_nothing  # or a reference cycle would await the garbage collector
        if request.closed_loop:
            self._busy_clients -= 1

    def _fail(self, scheduled: ScheduledRequest, now_s: float, failure: str) -> None:
        self.run.outcomes.append(Outcome.failed(scheduled, failure, now_s - scheduled.at_s))

    # The control loop.

    def _read_traffic(self) -> Traffic:
        if not self.metrics_available:
            return Traffic()
        report = LoadReport("", self.now_s, {"": self._queue.load(self.now_s)})
        previous, self._last_report = self._last_report, report
        return traffic_between(previous, report)[""]

    def _decide(self, traffic: Traffic) -> Decision:
        if self._baseline is None:
            state = self.fleet.state(self.now_s)
            return self._scaler.decide(state, traffic, self.metrics_available, self.now_s)
        observation = Observation(
            scaling=self._setup.service.scaling,
            traffic=traffic,
            size=self.fleet.size,
            ready=self.fleet.ready_count,
            start_s=self._setup.start_s,
            metrics_complete=self.metrics_available,
            concurrency_limit=self._concurrency_limit,
        )
        return self._baseline(observation, self.now_s)

    def _new_scaler(self) -> RevisionScaler:
        assumed_s = self._setup.assumed_start_s
        return RevisionScaler(self._setup.start_s if assumed_s is None else assumed_s)

    def _route(self) -> Route:
        (route,) = build_routes([self.fleet.state(self.now_s)], "")
        return route

    def _update_route(self) -> None:
        self._queue.update(self._route(), self.now_s)

    def _sample(self, reason: str) -> None:
        sample = FleetSample(
            at_s=self.now_s,
            ready=self.fleet.ready_count,
            replicas=len(self.fleet.replicas),
            desired=self.fleet.size,
            running=self._queue.running,
            queued=self._queue.waiting,
            reason=reason,
        )
        self.run.samples.append(sample)


def _do_nothing() -> None:
    pass
