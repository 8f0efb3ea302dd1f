"""`headrace check`."""

import json
from typing import TYPE_CHECKING

from headrace.commands.options import Files, Json

if TYPE_CHECKING:
    from manifests.service import Service


def check(files: Files, as_json: Json = False) -> None:
    """Say what manifests will run, and what in them is ignored or refused."""
    from headrace.terminal import out, plain
    from manifests.read import read_services

    services = read_services(files)
    if as_json:
        rows = [
            {
                "name": service.name,
                "namespace": service.namespace,
                "served_name": service.served_name,
                "storage_uri": service.storage_uri,
                "min_replicas": service.scaling.min_replicas,
                "max_replicas": service.scaling.max_replicas,
                "scale_metric": service.scaling.metric,
                "scale_target": service.scaling.target,
                "canary_percent": service.canary_percent,
                "key_sources": _key_sources(service),
                "warnings": service.warnings,
            }
            for service in services
        ]
        print(json.dumps(rows, indent=2))
        return
    for service in services:
        scaling, limit = service.scaling, service.container_concurrency
        unit = "requests a second" if scaling.metric == "rps" else "requests at once"
        percent = service.canary_percent
        facts = {
            "model": service.served_name,
            "weights": service.storage_uri,
            "engine": " ".join([service.engine, *service.engine_args]),
            "replicas": f"{scaling.min_replicas} to {scaling.max_replicas}",
            "target": f"{scaling.target:g} {unit} on each" + f", never over {limit}" * bool(limit),
            "GPUs": service.gpus and f"{service.gpus} for each replica",
            "timeout": f"{service.timeout_s} s",
            "canary": percent is not None and f"{percent}% of requests go to a new revision",
            "keys": ", ".join(_key_sources(service)),
        }
        out.print(service.key, style="bold")
        for label, fact in facts.items():
            if fact:
                out.print(plain(f"  {label:9} {fact}"))
        for warning in service.warnings:
            out.print(plain(f"  {'warning':9} {warning}"), style="yellow")


def _key_sources(service: "Service") -> list[str]:
    if not (sources := service.key_sources):
        return []
    places = ["the manifest"] * bool(sources.digests)
    places += [f"the Secret {name}" for name, _ in sources.secrets]
    return places + [f"the file {sources.file}"] * bool(sources.file)
