"""Defines `headrace cache verify`, which checks the weights that this machine has cached."""

import json
from dataclasses import asdict

from typer import Typer

from headrace.cli.options import Json, examples
from headrace_core.errors import HeadraceError
from headrace_core.text import strip_controls
from headrace_core.units import format_bytes

_EXAMPLES = examples("headrace cache verify")
app = Typer(no_args_is_help=True, help="Check the cache of weights.", epilog=_EXAMPLES)


@app.command(epilog=_EXAMPLES)
def verify(as_json: Json = False) -> None:
    """Check every cached file, and remove the damaged ones."""
    from serve.weights.audit import audit_cache
    from serve.weights.cache import WeightCache
    from serve.weights.verify import describe_checks

    audits = []
    for audit in audit_cache(WeightCache.from_environment()):
        audits.append(audit)
        if not as_json:
            checks = describe_checks(audit.verified) or "no file"
            print(f"{audit.digest[:12]}  {format_bytes(audit.bytes)}  verified {checks}")
            for path, problem in audit.damaged.items():
                print(strip_controls(f"  {path} is damaged: {problem}"))
    if as_json:
        print(json.dumps([asdict(audit) for audit in audits], indent=2))
    elif not audits:
        print("The cache holds no weights.")
    if count := sum(len(audit.damaged) for audit in audits):
        raise HeadraceError(f"removed {count} damaged file(s), which the next start fetches again")
