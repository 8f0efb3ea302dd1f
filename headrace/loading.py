"""Runs the load generator under a live display."""

import asyncio
import json
import signal
from collections.abc import Callable, Coroutine, Sequence
from pathlib import Path
from typing import Any

import uvloop
from rich.text import Text

from headrace.results import print_table
from headrace.terminal import err, out
from headrace_core.errors import BadInput, HeadraceError
from headrace_core.text import strip_controls
from loadtest.generator.client import Target
from loadtest.generator.generator import Generator, find_admin
from loadtest.generator.sweep import Level, concurrencies, fit_error, fit_profile, recommend
from loadtest.report.figures import percent, seconds
from loadtest.results import Objective, Run
from loadtest.workload import Lengths
from serve.server import raise_file_limit

Load = Callable[[Generator], Coroutine[Any, Any, None]]
_SHOW_EVERY_S = 0.5
_RECENT = 200


def measure(target: Target, seed: int, admin_url: str | None, load: Load) -> Run:
    async def main() -> Run:
        async with target.session() as session:
            admin = await find_admin(session, target, admin_url)
            generator = Generator(session, target, seed, target.model)
            with err.status("starting") as status:
                work = asyncio.create_task(generator.measure(load(generator), admin))
                for number in (signal.SIGINT, signal.SIGTERM):
                    asyncio.get_running_loop().add_signal_handler(number, work.cancel)
                while not (await asyncio.wait([work], timeout=_SHOW_EVERY_S))[0]:
                    status.update(Text(_progress(generator)))
            work.result()
            return generator.run

    raise_file_limit()
    return uvloop.run(main())


def _progress(generator: Generator) -> str:
    run = generator.run
    recent = run.outcomes[-_RECENT:]
    parts = [
        f"{generator.elapsed_s:.0f} s",
        f"{len(run.outcomes):,} done",
        f"{generator.in_flight} open",
    ]
    if waits := sorted(o.first_token_s for o in recent if o.first_token_s is not None):
        parts.append(f"first token {seconds(waits[len(waits) // 2])}")
    if failed := sum(bool(outcome.failure) for outcome in recent):
        parts.append(f"{failed} of the last {len(recent)} failed")
    if run.samples:
        parts.append("{0.ready}/{0.desired} replicas, {0.queued} queued".format(run.samples[-1]))
    return " | ".join(parts)


def sweep(
    target: Target, most: int, duration_s: float, lengths: Lengths, objective: Objective, seed: int
) -> list[Level]:
    """Doubles the concurrency until the objective is missed."""
    levels: list[Level] = []
    for users in concurrencies(most):
        load: Load = lambda g: g.closed_loop(users, duration_s, lengths)  # noqa: B023, E731
        run = measure(target, seed + users, None, load)
        if any(sample.ready > 1 for sample in run.samples):
            raise BadInput("a sweep measures one replica; set minReplicas and maxReplicas to 1")
        level = None if run.interrupted else Level.of(run, users, objective)
        if not level and not levels:
            cause = run.outcomes[0].failure if run.outcomes else "it was interrupted"
            raise HeadraceError(f"the sweep measured nothing: {cause or 'it was interrupted'}")
        levels += [level] if level else []
        if not level or level.attainment < objective.attainment:
            break
    return levels


def present_sweep(levels: Sequence[Level], objective: Objective, path: Path, as_json: bool) -> bool:
    """Whether any level met the objective."""
    target, profile = recommend(levels, objective), fit_profile(levels)
    error = fit_error(profile, levels)
    path.write_text(profile.model_dump_json(indent=2) + "\n")
    if as_json:
        found = {"scale_target": target, "profile": profile.model_dump(), "profile_error": error}
        print(json.dumps(found | {"levels": [level._asdict() for level in levels]}, indent=2))
        return target is not None
    if target:
        out.print(f"Use scaleTarget: {target}, so that {objective}.", style="bold green")
    else:
        out.print(f"Even one request at a time misses the aim that {objective}.", style="bold red")
    rows = [
        [
            str(at.concurrency),
            percent(at.attainment),
            seconds(at.first_token_s),
            seconds(at.per_token_s),
        ]
        for at in levels
    ]
    print_table(["concurrency", "attainment", "first token", "per token"], rows)
    out.print(
        strip_controls(
            f"The profile is in {path}; its time per token is within {error:.0%} of these."
        )
    )
    return target is not None
