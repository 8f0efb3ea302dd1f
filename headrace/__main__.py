"""The program's entry."""

import gc
import sys

from manifests.errors import HeadraceError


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
    match args:
        # A plain pull has nothing to parse, and typer takes as long to start as 150 MiB to come.
        case ["pull", uri, folder] if "-" not in (uri[:1], folder[:1]):
            from headrace.transfers import pull

            pull(uri, folder)
        case _:
            from headrace.cli import app

            app(prog_name="headrace")


if __name__ == "__main__":
    main()
