"""Builds workloads: which requests to send, and when. The same seed gives the same workload."""

import math
import random
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from headrace_core.errors import BadInput
from headrace_core.units import parse_duration

BLOCK_TOKENS = 512  # the size of a prefix block, unless a trace shows another; Mooncake's
MAX_REQUESTS = 10_000_000
MAX_DURATION_S = 31 * 86_400
MAX_SERVICE_DAYS = 250  # a simulation keeps a sample of each service for each second
_SHUFFLED_REQUESTS = 16  # few enough that a run of long prompts stays where it was
_NUMBER = r"\d{1,12}(?:\.\d+)?|\.\d+"


class ScheduledRequest(NamedTuple):
    """A request to send, `at_s` after the start of the run."""

    at_s: float
    prompt_tokens: int
    output_tokens: int
    blocks: tuple[int, ...] = ()  # requests with the same leading blocks share a prefix
    block_tokens: int = BLOCK_TOKENS  # the same for all requests of a workload


class Workload(NamedTuple):
    """The requests of an open-loop run, and the time that the run lasts at least."""

    requests: list[ScheduledRequest]  # in order of time
    duration_s: float


class LoadStep(NamedTuple):
    """A period whose request rate goes linearly from `first_rate` to `last_rate` a second."""

    seconds: float
    first_rate: float
    last_rate: float
    burst: int = 0  # requests that arrive at once as the step begins


class Lengths(NamedTuple):
    """The distribution of prompt and output lengths."""

    prompt_tokens: int = 256
    output_tokens: int = 128
    spread: float = 0  # the sigma of a log-normal with these means

    def draw(self, at_s: float, rng: random.Random) -> ScheduledRequest:
        """Returns a request with random lengths."""

        def around(mean: int) -> int:
            return max(1, round(mean * rng.lognormvariate(-(self.spread**2) / 2, self.spread)))

        return ScheduledRequest(at_s, around(self.prompt_tokens), around(self.output_tokens))


def parse_steps(text: str) -> list[LoadStep]:
    """Parses `--steps`: `60s@2` is a steady rate, `60s@2-15` a ramp, and `burst@100` a burst."""
    steps = []
    for item in text.split(","):
        length, _, rates = (part.strip() for part in item.partition("@"))
        match = re.fullmatch(rf"({_NUMBER})(?:-({_NUMBER}))?", rates, re.ASCII)
        if not match or (length == "burst" and not rates.isdigit()):
            raise BadInput(f"{item!r} is not a step; write it like 60s@2, 60s@2-15 or burst@100")
        if length == "burst":
            steps.append(LoadStep(seconds=0, first_rate=0, last_rate=0, burst=int(rates)))
        else:
            first_rate, last_rate = float(match[1]), float(match[2] or match[1])
            steps.append(LoadStep(parse_duration(length), first_rate, last_rate))
    return steps


def from_steps(
    steps: Sequence[LoadStep],
    lengths: Lengths,
    seed: int,
    rate_scale: float = 1,
    time_scale: float = 1,
) -> Workload:
    """Draws Poisson arrivals for the steps. `time_scale` changes their lengths, not their rates."""
    expected, duration_s = size_of_steps(steps, rate_scale, time_scale)
    check_limits(expected, duration_s)
    rng, start_s = random.Random(seed), 0.0
    requests = []
    for step in steps:
        scaled = LoadStep(
            seconds=step.seconds * time_scale,
            first_rate=step.first_rate * rate_scale,
            last_rate=step.last_rate * rate_scale,
            burst=round(step.burst * rate_scale),
        )
        requests += [lengths.draw(start_s + at_s, rng) for at_s in _arrivals(scaled, rng)]
        start_s += scaled.seconds
    return Workload(requests, duration_s)


def size_of_steps(
    steps: Sequence[LoadStep], rate_scale: float, time_scale: float
) -> tuple[float, float]:
    """Returns the number of requests to expect of the steps, and their duration in seconds."""
    expected = sum(
        s.burst + time_scale * s.seconds * (s.first_rate + s.last_rate) / 2 for s in steps
    )
    return expected * rate_scale, time_scale * sum(step.seconds for step in steps)


def from_requests(
    requests: Sequence[ScheduledRequest], seed: int, rate_scale: float = 1, time_scale: float = 1
) -> Workload:
    """Scales a trace by dropping or repeating requests at random. `time_scale` keeps the rate."""
    copies = rate_scale * time_scale
    duration_s = requests[-1].at_s * time_scale if requests else 0
    check_limits(len(requests) * copies, duration_s)
    rng = random.Random(seed)
    scaled = [
        # A copy comes up to a second later, or repeating would make a burst of every request.
        request._replace(at_s=request.at_s * time_scale + (rng.random() if copy else 0))
        for request in requests
        for copy in range(math.floor(copies + rng.random()))
    ]
    return Workload(sorted(scaled), duration_s)


def shuffled(workload: Workload, seed: int) -> Workload:
    """Returns a workload with the same arrival times, at which neighbours have changed places.

    This varies a recorded trace. Moving the times instead would smooth its bursts away.
    """
    rng, requests = random.Random(seed), []
    for start in range(0, len(workload.requests), _SHUFFLED_REQUESTS):
        group = workload.requests[start : start + _SHUFFLED_REQUESTS]
        for slot, request in zip(group, rng.sample(group, len(group)), strict=True):
            requests.append(request._replace(at_s=slot.at_s))
    return Workload(requests, workload.duration_s)


def _arrivals(step: LoadStep, rng: random.Random) -> Iterator[float]:
    """Yields a step's arrival times. A ramp is drawn at its peak rate, and then thinned."""
    yield from [0.0] * step.burst
    peak = max(step.first_rate, step.last_rate)
    if not peak:
        return
    at_s = rng.expovariate(peak)
    while at_s < step.seconds:
        rate = step.first_rate + (step.last_rate - step.first_rate) * at_s / step.seconds
        if rng.random() * peak < rate:
            yield at_s
        at_s += rng.expovariate(peak)


def check_limits(requests: float, duration_s: float, services: int = 1) -> None:
    """Raises `BadInput` for a load that is too large to hold or too long to simulate."""
    if not requests <= MAX_REQUESTS:  # written so that NaN is refused too
        raise BadInput(
            f"that is {requests:,.0f} requests, over the limit of {MAX_REQUESTS:,}; "
            "lower --rate-scale or --time-scale"
        )
    if duration_s > MAX_DURATION_S:
        raise BadInput(
            f"that lasts {duration_s / 86_400:,.0f} days, over the limit of 31; lower --time-scale"
        )
    if services * duration_s > MAX_SERVICE_DAYS * 86_400:
        raise BadInput(
            f"that is {services:,} services for {duration_s / 86_400:,.1f} days each, over the "
            f"limit of {MAX_SERVICE_DAYS} days in all; lower --time-scale"
        )
