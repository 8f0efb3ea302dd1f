"""Defines the benchmark's engines, objectives and loads.

They were fixed before any tuning. `TUNING` may be used for that, and `PUBLISHED` may not.
"""

import math
import random
from typing import NamedTuple

from loadtest.workload import BLOCK_TOKENS, Lengths, Workload, from_steps, parse_steps
from manifests.spec import LatencyObjective
from serve.engines.profile import LatencyProfile


class KneeProfile(LatencyProfile):
    """An engine whose step hardly slows up to `knee` sequences, and then with their square."""

    knee: int = 24

    def step_time_s(self, sequences, prompt_tokens):
        past_knee = max(0, sequences / self.knee - 1)
        return super().step_time_s(sequences, prompt_tokens) + self.step_s * past_knee**2


class StairProfile(LatencyProfile):
    """An engine that pads its batch to a multiple of `tile`, and slows with the root of that."""

    tile: int = 8

    def step_time_s(self, sequences, prompt_tokens):
        tiles = math.ceil(sequences / self.tile)
        return self.step_s * math.sqrt(tiles) + self.prompt_token_s * prompt_tokens


def scaled(step_s, **fields):
    """Returns a profile with the default's proportions, at another speed."""
    parts = {"step_per_sequence_s": step_s / 100, "prompt_token_s": step_s / 200}
    return LatencyProfile(step_s=step_s, **parts | fields)


class Shift(NamedTuple):
    """A change in the requests that begins in mid-run. With `over_s`, ever more are of the new."""

    lengths: Lengths
    over_s: float = 0
    cached_share: float = 0


class Case(NamedTuple):
    name: str
    profile: LatencyProfile
    objective: LatencyObjective
    steps: str
    lengths: Lengths
    initial_replicas: int  # the same for every run, and enough for the first load
    start_s: float = 60
    cached_share: float = 0  # of each prompt, a prefix that all requests have
    shift: Shift | None = None

    def workload(self, seed):
        requests, duration_s = from_steps(parse_steps(self.steps), self.lengths, seed)
        rng, drawn = random.Random(-1 - seed), []
        for request in requests:
            cached_share, since_s = self.cached_share, request.at_s - duration_s / 2
            if self.shift and since_s > rng.random() * self.shift.over_s:
                request = self.shift.lengths.draw(request.at_s, rng)
                cached_share = self.shift.cached_share
            shared = int(request.prompt_tokens * cached_share / BLOCK_TOKENS)
            drawn.append(request._replace(blocks=tuple(range(shared))))
        return Workload(drawn, duration_s)


def wave(peak):
    """Returns an hour that rises from 40% of this rate to all of it, and falls to 50%."""
    low, end = f"{0.4 * peak:g}", f"{0.5 * peak:g}"
    return f"5m@{low},20m@{low}-{peak},15m@{peak},15m@{peak}-{end},5m@{end}"


def steady(rate):
    return f"60m@{rate}"


CHAT, LONG_ANSWERS = Lengths(500, 300, 0.5), Lengths(800, 1000, 0.5)
DOCUMENTS = Lengths(4000, 200, 0.4)

TUNING = (
    Case("20 ms, TPOT", scaled(0.02), LatencyObjective(2, 0.035), wave(12), CHAT, 3),
    Case("100 ms, steady", scaled(0.1), LatencyObjective(5, 0.2, 95), steady(4), CHAT, 6, 120),
    Case("10 ms, TTFT", scaled(0.01), LatencyObjective(0.8), wave(10), DOCUMENTS, 3, 30),
    Case("16 slots", scaled(0.025, max_sequences=16), LatencyObjective(2), wave(8), CHAT, 4),
    Case("knee", KneeProfile(), LatencyObjective(2, 0.05), wave(12), CHAT, 3),
    Case(
        "prompts shrink",
        scaled(0.02),
        LatencyObjective(3, 0.05),
        steady(8),
        DOCUMENTS,
        8,
        shift=Shift(Lengths(300, 600, 0.5)),
    ),
    Case(
        "prompts grow",
        scaled(0.02),
        LatencyObjective(3, 0.05),
        steady(8),
        Lengths(300, 600, 0.5),
        4,
        shift=Shift(DOCUMENTS, over_s=600),
    ),
)

PUBLISHED = (
    Case("6 ms step", scaled(0.006), LatencyObjective(0.5, 0.009), wave(16), LONG_ANSWERS, 3, 30),
    Case("60 ms step", scaled(0.06), LatencyObjective(3, 0.15), wave(10), CHAT, 3, 120),
    Case(
        "CPU, 200 ms step",
        scaled(0.2, step_per_sequence_s=0.03, prompt_tokens_per_step=128, max_sequences=32),
        LatencyObjective(5, 0.5, 95),
        steady(1.5),
        Lengths(200, 60, 0.5),
        8,
        30,
    ),
    Case("long prompts", scaled(0.03), LatencyObjective(3, None, 95), wave(7), DOCUMENTS, 3),
    Case(
        "small KV cache",
        scaled(0.015, memory_tokens=60_000),
        LatencyObjective(2),
        wave(8),
        LONG_ANSWERS,
        4,
    ),
    Case(
        "knee at 12",
        KneeProfile(step_s=0.04, knee=12),
        LatencyObjective(2, 0.08),
        wave(6),
        CHAT,
        4,
        120,
    ),
    Case("stairs", StairProfile(step_s=0.015), LatencyObjective(1, 0.04), wave(14), CHAT, 3),
    Case(
        "prompts shrink at once",
        scaled(0.03),
        LatencyObjective(4, 0.07),
        steady(6),
        Lengths(3000, 150, 0.4),
        7,
        shift=Shift(Lengths(400, 500, 0.5)),
    ),
    Case(
        "answers shrink, prompts grow",
        scaled(0.015),
        LatencyObjective(2, 0.03),
        steady(9),
        Lengths(400, 700, 0.5),
        5,
        shift=Shift(Lengths(3000, 150, 0.4), over_s=900),
    ),
    Case(
        "cache hits end",
        scaled(0.02),
        LatencyObjective(3, 0.045),
        steady(7),
        Lengths(3000, 400, 0.3),
        4,
        cached_share=0.9,
        shift=Shift(Lengths(3000, 400, 0.3), over_s=900),
    ),
)
