"""Prints the benchmark's tables in Markdown."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from benchmarks.policy.compare import PEERS, Case, best_attainment, cost_at
from benchmarks.policy.runs import LEVELS, NEARLY

_CURVE_LEVELS = (0.5, 0.7, 0.8, 0.9, 0.95, 0.99)
_RECURRING_RATIO = 0.7


def print_report(cases: Sequence[Case]) -> None:
    groups = {
        **_grouped(cases, lambda case: case.kind),
        **_grouped(cases, lambda case: f"{case.load} (trace)" if case.kind == "trace" else ""),
        **_grouped(cases, lambda case: f"start of {case.start_s} s"),
        **_grouped(cases, lambda case: f"containerConcurrency {case.limit or 'unset'}"),
        "**all**": list(cases),
    }
    groups.pop("", None)
    print("The same manifest: mean attainment, and cost over Headrace's.\n")
    print_table(
        ["Loads", "Runs", "A peer wins", "By seed", "Headrace", *PEERS],
        ([name, *_untuned_row(group)] for name, group in groups.items()),
    )
    print("Each at its best target: cost over the best peer's, at equal attainment.\n")
    levels = [f"At {level:.0%}" for level in LEVELS]
    print_table(
        ["Loads", "Headrace", "By seed", *levels, "Fixed fleet", "Clairvoyant"],
        ([name, *_tuned_row(group)] for name, group in groups.items()),
    )
    print("Cost against attainment, over the right fixed fleet's cost, where all reach it.\n")
    policies = ["headrace", *PEERS, "fixed", "clairvoyant"]
    print_table(
        ["Attainment", "Cases", *policies],
        (_curve_row(cases, policies, level) for level in _CURVE_LEVELS),
    )
    _print_recurring(cases)
    _print_unreached(cases)


def save_runs(cases: Sequence[Case], path: Path) -> None:
    """Writes every run as a row of a tab-separated file."""
    rows = ["load\tstart_s\tlimit\tseed\tpolicy\ttarget_or_size\treplica_seconds\tattainment"]
    for case in cases:
        for policy, sweep in case.sweeps.items():
            for setting, result in sweep.items():
                cells = (case.load, case.start_s, case.limit, case.seed, policy, setting, *result)
                rows.append("\t".join(map(str, cells)))
    path.write_text("\n".join(rows) + "\n", encoding="utf-8")


def _untuned_row(cases: Sequence[Case]) -> list[str]:
    def lost_share(some: Sequence[Case]) -> float:
        return statistics.mean(lost for case in some for lost in case.lost())

    ours = [result for case in cases for result in case.untuned("headrace")]
    row = [str(len(ours)), f"{lost_share(cases):.0%}", _by_seed(cases, lost_share, ".0%")]
    for policy in ("headrace", *PEERS):
        results = [result for case in cases for result in case.untuned(policy)]
        ratios = (a.cost / b.cost for a, b in zip(results, ours, strict=True))
        attainment = statistics.mean(result.attainment for result in results)
        row.append(f"{attainment:.1%} at {statistics.geometric_mean(ratios):.2f}")
    return row


def _tuned_row(cases: Sequence[Case]) -> list[str]:
    return [
        f"{_ratio(cases):.2f}",
        _by_seed(cases, _ratio, ".2f"),
        *(f"{_ratio(cases, levels=[level]):.2f}" for level in LEVELS),
        *(f"{_ratio(cases, policy):.2f}" for policy in ("fixed", "clairvoyant")),
    ]


def _curve_row(cases: Sequence[Case], policies: Sequence[str], level: float) -> list[str]:
    reached = [c for c in cases if all(best_attainment([s]) >= level for s in c.sweeps.values())]

    def relative_cost(case: Case, policy: str) -> float:
        fixed = case.sweeps["fixed"]
        right_cost = cost_at(fixed, min(LEVELS[-1], best_attainment([fixed]) - NEARLY))
        return cost_at(case.sweeps[policy], level) / right_cost

    means = (statistics.geometric_mean(relative_cost(c, p) for c in reached) for p in policies)
    return [f"{level:.0%}", str(len(reached)), *(f"{mean:.2f}" for mean in means)]


def _print_recurring(cases: Sequence[Case]) -> None:
    recurring = [case for case in cases if case.kind == "recurring bursts"]
    if possible := [c for c in recurring if c.cost_ratio("clairvoyant") <= _RECURRING_RATIO]:
        print(
            f"The clairvoyant schedule reaches {_RECURRING_RATIO} in {len(possible)} of "
            f"{len(recurring)} cases of recurring bursts. "
            f"There Headrace has {_ratio(possible):.2f}."
        )


def _print_unreached(cases: Sequence[Case]) -> None:
    best = [
        (best_attainment([c.sweeps["headrace"]]), best_attainment(c.peer_sweeps)) for c in cases
    ]
    only_ours = sum(theirs < level <= ours for ours, theirs in best for level in LEVELS)
    only_theirs = sum(ours < level <= theirs for ours, theirs in best for level in LEVELS)
    print(
        f"Of {len(cases) * len(LEVELS)} levels, only Headrace reaches {only_ours}, "
        f"and only a peer {only_theirs}."
    )


def _ratio(
    cases: Sequence[Case], policy: str = "headrace", levels: Sequence[float] = LEVELS
) -> float:
    return statistics.geometric_mean(case.cost_ratio(policy, levels) for case in cases)


def _by_seed(cases: Sequence[Case], figure: Callable[[Sequence[Case]], float], spec: str) -> str:
    figures = [figure(group) for group in _grouped(cases, lambda case: str(case.seed)).values()]
    return f"{min(figures):{spec}} to {max(figures):{spec}}"


def _grouped(cases: Sequence[Case], key: Callable[[Case], str]) -> dict[str, list[Case]]:
    groups = defaultdict(list)
    for case in cases:
        groups[key(case)].append(case)
    return groups


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")
    print()
