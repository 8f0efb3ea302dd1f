"""The long-running processes, one at a time: `serve`, `gateway` and `autoscaler`."""

import os
import sys
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

from typer import Argument, Option

from headrace.cli.options import (
    AdminPort,
    Context,
    EngineChoice,
    EngineOption,
    GroupChoice,
    Host,
    MaxQueue,
    Port,
)
from headrace_core.errors import BadInput, HeadraceError

if TYPE_CHECKING:
    import asyncio


def serve(
    uri: Annotated[str, Argument(help="The weights: s3://, hf://, file:// or a path.")],
    engine_flags: Annotated[list[str] | None, Argument(metavar="[-- ENGINE FLAGS]")] = None,
    name: Annotated[str, Option(help="The model's name in requests. Default: from URI.")] = "",
    host: Host = "127.0.0.1",
    port: Port = 8080,
    engine: EngineOption = EngineChoice.auto,
    gpus: Annotated[int, Option(min=0, help="GPUs it must have; sets tensor parallelism.")] = 0,
    max_concurrency: Annotated[int | None, Option(min=1, help="Refuse requests past this.")] = None,
    drain_timeout: Annotated[float, Option(min=0, help="Seconds to finish after SIGTERM.")] = 300,
    hang_timeout: Annotated[float, Option(min=1, help="Fail after this many s stuck.")] = 180,
    upstream: Annotated[str, Option(help="Front the OpenAI server at this URL instead.")] = "",
    link_dir: Annotated[Path | None, Option(hidden=True)] = None,
    subfolder: Annotated[str, Option(hidden=True)] = "",
    mount: Annotated[list[str] | None, Option(hidden=True)] = None,
    memory_limit: Annotated[int | None, Option(hidden=True)] = None,
    cause_file: Annotated[Path | None, Option(hidden=True)] = None,
    hold_file: Annotated[Path | None, Option(hidden=True)] = None,
    gang: Annotated[bool, Option(hidden=True)] = False,
) -> None:
    """Run one replica."""

    async def main(stop: "asyncio.Event") -> None:
        from manifests.parse.uri import parse_uri
        from manifests.render.gang import HOSTS_VARIABLE, RANK_VARIABLE
        from manifests.spec import Mount
        from serve.engines.choose import build_engine
        from serve.engines.engine import EngineSettings
        from serve.engines.external import ExternalEngine
        from serve.protocol import DIGEST_VARIABLE
        from serve.replica.gang import GangReplica
        from serve.replica.replica import Replica, ReplicaSettings
        from serve.replica.run import run_replica
        from serve.server import listen

        if engine != EngineChoice.synthetic and not upstream:
            parse_uri(uri)
        listener = listen(host, port)
        served_name = name or Path(uri).name.partition(":")[0] or "model"
        flags = tuple(engine_flags or ())
        rank = int(os.environ[RANK_VARIABLE]) if gang else 0
        hosts = tuple(os.environ[HOSTS_VARIABLE].split(",")) if gang else ()
        tuning = EngineSettings(
            served_name, flags, gpus, memory_limit, max_concurrency, rank, hosts
        )
        built = (
            ExternalEngine(tuning, upstream, bool(uri))
            if upstream
            else build_engine(engine.value, tuning)
        )
        settings = ReplicaSettings(
            uri,
            served_name,
            max_concurrency,
            drain_timeout,
            hang_timeout,
            os.environ.get(DIGEST_VARIABLE, ""),
            link_dir,
            hold_file,
            subfolder=subfolder,
            mounts=tuple(Mount(*text.split("=", 1)) for text in mount or ()),
        )
        urls = [f"http://{peer}:{port}" for peer in hosts]
        replica = GangReplica(built, settings, rank, urls) if gang else Replica(built, settings)
        await run_replica(replica, listener, stop)

    run_until_stopped(main, cause_file)


def gateway(
    autoscaler_url: Annotated[
        str, Option(help="Where routes come from.")
    ] = "http://127.0.0.1:8081",
    host: Host = "127.0.0.1",
    port: Port = 8080,
    admin_port: AdminPort = 8082,
    max_queue: MaxQueue = 1000,
    linger: Annotated[int, Option(min=0, help="Seconds to keep accepting after SIGTERM.")] = 0,
) -> None:
    """Run a gateway. It needs the autoscaler's token in HEADRACE_TOKEN."""

    async def main(stop: "asyncio.Event") -> None:
        from headrace.lifeline import give_notice_on
        from serve.gateway.run import run_gateway
        from serve.server import listen

        give_notice_on(stop)
        await run_gateway(
            token=_token(),
            public=listen(host, port),
            admin=listen(host, admin_port, "--admin-port"),
            stop=stop,
            autoscaler_url=autoscaler_url.rstrip("/"),
            max_waiting=max_queue,
            linger_s=linger,
        )

    run_until_stopped(main)


def autoscaler(
    host: Host = "127.0.0.1",
    port: Port = 8081,
    group: Annotated[GroupChoice, Option(help="The API group to serve.")] = GroupChoice.kserve,
    context: Context = None,
    run_dir: Annotated[Path | None, Option(hidden=True)] = None,
    engine: Annotated[EngineChoice, Option(hidden=True)] = EngineChoice.auto,
    spares: Annotated[int, Option(hidden=True)] = 0,
) -> None:
    """Run a cluster's autoscaler."""

    async def main(stop: "asyncio.Event") -> None:
        from headrace.autoscaler_process import kube_fleet, local_fleet, run_autoscaler
        from serve.server import listen

        if run_dir:
            fleet = local_fleet(run_dir, engine.value, spares, _token())
        else:
            fleet = kube_fleet(group.value, context)
        await run_autoscaler(fleet, listen(host, port), stop, run_dir)

    run_until_stopped(main)


def pre_stop(port: int, send: Annotated[bool, Option("--signal")] = False) -> None:
    """A container's preStop hook: waits until its server listens, and so handles SIGTERM.

    The kernel drops a signal that process 1 has no handler for. A pod that is deleted as it
    starts would miss its only one, and hold its GPU for the whole grace period.
    """
    import signal
    import time

    from headrace.locate import listens

    while not listens(port):
        time.sleep(0.1)
    if send:
        os.kill(1, signal.SIGTERM)


def _token() -> str:
    from serve.protocol import TOKEN_VARIABLE

    if token := os.environ.get(TOKEN_VARIABLE):
        return token
    raise BadInput(f"{TOKEN_VARIABLE} is not set; gateways and autoscalers must share one secret")


def run_until_stopped(
    main: Callable[["asyncio.Event"], Coroutine[Any, Any, None]], cause_file: Path | None = None
) -> NoReturn:
    import logging

    import uvloop

    from headrace.lifeline import hold_lifeline
    from headrace.terminal import print_error, start_logging
    from headrace_core.logs import wants_json
    from serve.server import raise_file_limit, stop_requested

    async def run() -> None:
        await main(stop_requested())

    hold_lifeline()
    start_logging()
    raise_file_limit()
    log, code = logging.getLogger(__name__), 0
    try:
        uvloop.new_event_loop().run_until_complete(run())
    except HeadraceError as error:
        if cause_file:
            cause_file.write_text(str(error))
        (log.error if wants_json() else print_error)(str(error))
        code = error.exit_code
    except Exception:
        log.exception("an unexpected failure")
        code = 1
    # A normal exit would wait for a thread that is still loading a model nobody wants.
    sys.stderr.flush()
    os._exit(code)
