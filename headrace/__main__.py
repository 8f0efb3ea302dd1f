"""The program's entry."""

import gc
import sys
from pathlib import Path

from headrace_core.errors import HeadraceError


def main() -> None:
    # At the default of 700, collecting among objects that all stay takes a fifth of a start,
    # and an autoscaler walks every object that it mirrors every few seconds.
    # The second generation is kept small, or to collect it would be a pause of a quarter second.
    gc.set_threshold(50_000, 1, 50)
    try:
        _run(sys.argv[1:])
    except HeadraceError as error:
        from headrace.terminal import print_error

        print_error(str(error))
        sys.exit(error.exit_code)
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        gc.freeze()  # or the interpreter's exit collects them once more


def _run(args: list[str]) -> None:
    """Starting typer takes up to half of an everyday command, so their plain forms do without."""
    plain = not any(arg.startswith("-") for arg in args)
    match args:
        case ["pull", uri, folder] if plain:
            from headrace.transfers import pull

            pull(uri, folder)
        case ["check", *files] if files and plain:
            from headrace.check import check

            check(list(map(Path, files)))
        case ["status"] | ["status", "--url", _]:
            from headrace.status import show_status

            show_status(args[2] if args[1:] else None)
        case _:
            from headrace.cli.main import app

            app(prog_name="headrace")


if __name__ == "__main__":
    main()
