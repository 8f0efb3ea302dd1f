"""Defines `headrace serve`, which runs one replica."""

import asyncio
import os
import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from headrace.cli.daemon import run_until_stopped
from headrace.cli.options import EngineChoice, EngineOption, Host, Port, examples

app = Typer()


@app.command(
    rich_help_panel="Single processes",
    epilog=examples("headrace serve s3://models/llama --name llama -- --max-model-len 8192"),
)
def serve(
    uri: Annotated[
        str, Argument(help="The weights: s3://, hf://, gs://, https://, oci:// or a path.")
    ],
    engine_flags: Annotated[list[str] | None, Argument(metavar="[-- ENGINE FLAGS]")] = None,
    name: Annotated[str, Option(help="The model's name in requests. Default: from URI.")] = "",
    host: Host = "127.0.0.1",
    port: Port = 8080,
    engine: EngineOption = EngineChoice.auto,
    gpus: Annotated[int, Option(min=0, help="GPUs it must have; sets tensor parallelism.")] = 0,
    max_concurrency: Annotated[int | None, Option(min=1, help="Refuse requests past this.")] = None,
    drain_timeout: Annotated[float, Option(min=0, help="Seconds to finish after SIGTERM.")] = 300,
    hang_timeout: Annotated[
        float,
        Option(
            min=1,
            envvar="HEADRACE_HANG_TIMEOUT",
            help="Fail after this many seconds without progress.",
        ),
    ] = 180,
    upstream: Annotated[str, Option(help="Proxy to the OpenAI server at this URL instead.")] = "",
    # Rendered pods and `up` pass the hidden options.
    link_dir: Annotated[Path | None, Option(hidden=True)] = None,
    subfolder: Annotated[str, Option(hidden=True)] = "",
    mount: Annotated[list[str] | None, Option(hidden=True)] = None,
    memory_limit: Annotated[int | None, Option(hidden=True)] = None,
    cause_file: Annotated[Path | None, Option(hidden=True)] = None,
    hold_file: Annotated[Path | None, Option(hidden=True)] = None,
    gang: Annotated[bool, Option(hidden=True)] = False,
    prefetch: Annotated[bool, Option(hidden=True)] = False,
) -> None:
    """Run one replica."""
    launched_s = time.monotonic()  # before the imports, which are part of a start

    async def main(stop: asyncio.Event) -> None:
        from headrace_core.addresses import join_host_port
        from manifests.parse.uri import parse_uri, without_query
        from manifests.render.gang import HOSTS_VARIABLE, RANK_VARIABLE
        from manifests.render.modelcar import IMAGES_VARIABLE
        from manifests.spec import Mount
        from serve.engines.choose import build_engine, find_vllm
        from serve.engines.engine import Engine, EngineSettings
        from serve.engines.external import ExternalEngine
        from serve.protocol import DIGEST_VARIABLE
        from serve.replica.app import run_replica
        from serve.replica.gang import GangReplica
        from serve.replica.key_guard import refuse_api_key
        from serve.replica.prefetch import PrefetchReplica
        from serve.replica.replica import Replica
        from serve.replica.settings import ReplicaSettings
        from serve.server import listen

        refuse_api_key(os.environ, engine_flags or ())
        if engine != EngineChoice.synthetic and not upstream:
            parse_uri(uri)  # a bad URI fails before anything starts
        listener = listen(host, port)
        last_part = Path(without_query(uri)).name.partition(":")[0].removesuffix("@sha256")
        served_name = name or last_part or "model"
        rank = int(os.environ[RANK_VARIABLE]) if gang else 0
        hosts = tuple(os.environ[HOSTS_VARIABLE].split(",")) if gang else ()
        engine_settings = EngineSettings(
            served_name,
            tuple(engine_flags or ()),
            gpus=0 if prefetch else gpus,
            memory_limit_bytes=memory_limit,
            max_concurrency=max_concurrency,
            rank=rank,
            hosts=hosts,
        )
        model_engine: Engine
        if upstream:
            model_engine = ExternalEngine(engine_settings, upstream, bool(uri))
        elif prefetch and gpus and engine == EngineChoice.auto and find_vllm():
            model_engine = build_engine("vllm", engine_settings)  # as a replica with those GPUs
        else:
            model_engine = build_engine(engine.value, engine_settings)
        settings = ReplicaSettings(
            uri,
            served_name,
            max_concurrency=max_concurrency,
            drain_timeout_s=drain_timeout,
            hang_timeout_s=hang_timeout,
            token_digest=os.environ.get(DIGEST_VARIABLE, ""),
            link_dir=link_dir,
            hold_file=hold_file,
            launched_s=launched_s,
            subfolder=subfolder,
            mounts=tuple(Mount(*text.split("=", 1)) for text in mount or ()),
            engine_args=engine_settings.args,
            images=os.environ.get(IMAGES_VARIABLE, ""),
            sibling_host=listener.getsockname()[0] if _shares_with_siblings() else "",
            model_on_cpu=not gpus and not upstream,
        )
        replica: Replica
        if gang:
            rank_urls = [f"http://{join_host_port(each, port)}" for each in hosts]
            replica = GangReplica(model_engine, settings, rank, rank_urls)
        elif prefetch:
            replica = PrefetchReplica(model_engine, settings)
        else:
            replica = Replica(model_engine, settings)
        await run_replica(replica, listener, stop)

    run_until_stopped(main, cause_file)


def _shares_with_siblings() -> bool:
    """Returns whether this is a pod of the autoscaler's, and sharing is not switched off.

    The replicas of `up`, which hands them their sockets, share one cache instead.
    """
    from headrace_core.errors import BadInput
    from manifests.names import SIBLINGS_VARIABLE
    from serve.protocol import DIGEST_VARIABLE, SOCKETS_VARIABLE

    choice = os.environ.get(SIBLINGS_VARIABLE) or "true"
    if choice not in ("true", "false"):
        raise BadInput(f"{SIBLINGS_VARIABLE} must be true or false, not {choice!r}")
    is_pod = all(map(os.environ.get, ("KUBERNETES_SERVICE_HOST", DIGEST_VARIABLE)))
    return choice == "true" and is_pod and SOCKETS_VARIABLE not in os.environ
