"""Runs a long-lived process: a replica, a gateway, an autoscaler or the job controller."""

import asyncio
import logging
import os
import sys
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any, NoReturn

from headrace.cli.terminal import print_error, start_logging
from headrace_core.errors import BadInput, HeadraceError
from headrace_core.logs import wants_json

log = logging.getLogger(__name__)


def run_until_stopped(
    main: Callable[[asyncio.Event], Coroutine[Any, Any, None]], cause_file: Path | None = None
) -> NoReturn:
    """Runs `main` with an event that SIGTERM or Ctrl-C sets, and exits when it returns.

    The message of a known error is also written to `cause_file`, for the kubelet or `up` to read.
    """
    import uvloop

    from serve.server import raise_file_limit, stop_requested

    async def run() -> None:
        await main(stop_requested())

    start_logging()
    raise_file_limit()
    exit_code = 0
    try:
        uvloop.new_event_loop().run_until_complete(run())
    except HeadraceError as error:
        if cause_file:
            cause_file.write_text(str(error))
        if wants_json():
            log.error("%s", error)
        else:
            print_error(str(error))
        exit_code = error.exit_code
    except Exception:
        log.exception("an unexpected failure")
        exit_code = 1
    # A normal exit would wait for a thread that is still loading a model that nobody needs.
    sys.stderr.flush()
    os._exit(exit_code)


def require_token() -> str:
    """Returns the secret that gateways and autoscalers share, from the environment."""
    from serve.protocol import TOKEN_VARIABLE

    if token := os.environ.get(TOKEN_VARIABLE):
        return token
    raise BadInput(f"{TOKEN_VARIABLE} is not set; gateways and autoscalers must share one secret")
