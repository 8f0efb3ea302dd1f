"""Runs the command line, as `headrace` or as `python -m headrace`."""

import gc
import sys

from headrace_core.errors import HeadraceError


def main() -> None:
    """Runs one command, and turns a known error into a message and an exit code."""
    # At the default threshold of 700, garbage collection takes a fifth of a start, and makes an
    # autoscaler walk all of its informers' caches every few seconds. The second generation is kept
    # small, or collecting it would be a pause of a quarter second.
    gc.set_threshold(50_000, 1, 50)
    try:
        from headrace.cli import app

        app(prog_name="headrace")
    except HeadraceError as error:
        from headrace.cli.terminal import print_error

        print_error(str(error))
        sys.exit(error.exit_code)
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        gc.freeze()  # spares the interpreter a last full collection as it exits


if __name__ == "__main__":
    # `python -m` puts the working directory first on the path, where a user's own serve.py or
    # manifests.py would hide our package of that name.
    if not sys.flags.safe_path:
        del sys.path[0]
    main()
