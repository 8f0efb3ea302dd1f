"""Says what manifests will run."""

import json
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from headrace.terminal import out
from headrace.training.job import Job, RunTarget
from headrace.training.read import jobs_in
from headrace_core.text import strip_controls
from manifests.read import read_all, require_services, services_in
from manifests.spec import ServiceSpec

_SECRET_FLAG = re.compile(r"(--[\w-]{0,40}(?:token|password|secret)[= ])(?!--)\S+")


def check(files: Sequence[Path], as_json: bool = False) -> None:
    os.environ["PYDANTIC_DISABLE_PLUGINS"] = (
        "__all__"  # looking for them reads every package's files
    )
    jobs = jobs_in(documents := read_all(files), RunTarget())
    services = services_in(documents) if jobs else require_services(documents, files)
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
                "adapters": service.adapters,
                "mounts": dict(service.mounts),
                "canary_percent": service.canary_percent,
                "key_sources": _key_sources(service),
                "warnings": service.warnings,
            }
            for service in services
        ]
        # One list never holds both, so that a reader of services' keys meets no row without them.
        print(json.dumps(rows or list(map(_job_row, jobs)), indent=2))
        return
    for job in jobs:
        _show(f"{job.namespace}/{job.name}", _job_facts(job), job.warnings)
    for service in services:
        scaling, limit = service.scaling, service.container_concurrency
        unit = "requests a second" if scaling.metric == "rps" else "requests at once"
        percent = service.canary_percent
        facts = {
            "model": service.served_name,
            "adapters": ", ".join(service.adapters),
            "weights": _weights(service),
            "mounts": ", ".join(f"{uri} at {path}" for path, uri in service.mounts),
            "engine": not service.custom and " ".join([service.engine, *service.engine_args]),
            "server": service.custom and " ".join(_command_line(service)),
            "replicas": f"{scaling.min_replicas} to {scaling.max_replicas}",
            "target": f"{scaling.target:g} {unit} on each" + f", never over {limit}" * bool(limit),
            "shrinks": _shrinking(service),
            "GPUs": service.gpus and f"{service.gpus * service.pods} for each replica",
            "gang": service.pods > 1 and _gang(service),
            "network": service.wants_fabric and "the nodes' fabric",
            "timeout": f"{service.timeout_s} s",
            "canary": percent is not None and f"{percent}% of requests go to a new revision",
            "keys": ", ".join(_key_sources(service)),
        }
        _show(service.key, facts, service.warnings)


def _show(title: str, facts: Mapping[str, object], warnings: Sequence[str]) -> None:
    out.print(title, style="bold")
    for label, fact in facts.items():
        if fact:
            out.print(strip_controls(_SECRET_FLAG.sub(r"\1...", f"  {label:9} {fact}")))
    for warning in warnings:
        out.print(strip_controls(f"  {'warning':9} {warning}"), style="yellow")


def _job_row(job: Job) -> dict[str, object]:
    named = {"name": job.name, "namespace": job.namespace, "kind": job.kind}
    return named | {"ranks": len(job.ranks), "gpus": job.gpus, "warnings": job.warnings}


def _job_facts(job: Job) -> dict[str, object]:
    roles = Counter(rank.role.name.partition("-")[0] for rank in job.ranks)
    retried = any(rank.role.restart != "Never" for rank in job.ranks)
    return {
        "kind": job.kind,
        "pods": ", ".join(f"{count} {role}" for role, count in roles.items()),
        "GPUs": job.gpus and f"{job.gpus} in all",
        "network": job.wants_fabric and "the nodes' fabric",
        "retries": job.policy.max_retries * retried or "none",
    }


def _weights(service: ServiceSpec) -> str:
    text = (service.storage_uri or "") + f", its folder {service.subfolder}" * bool(
        service.subfolder
    )
    return text + " in the bucket that its storage key names" * text.startswith("s3:///")


def _gang(service: ServiceSpec) -> str:
    return "{} pods, at tensor size {} and pipeline size {}".format(*service.parallelism or ())


def _command_line(service: ServiceSpec) -> list[str]:
    server = service.container
    return [server["image"], *server.get("command", []), *server.get("args", [])]


def _shrinking(service: ServiceSpec) -> str:
    scaling = service.scaling
    spans = {
        "by the load of the last {:g} s": scaling.window_s,
        "{:g} s after the load fell": scaling.scale_down_delay_s,
        "to zero after a further {:g} s": scaling.last_replica_s,
    }
    return ", ".join(words.format(span_s) for words, span_s in spans.items() if span_s)


def _key_sources(service: ServiceSpec) -> list[str]:
    if not (sources := service.key_sources):
        return []
    places = ["the manifest"] * bool(sources.digests)
    places += [f"the Secret {name}" for name, _ in sources.secrets]
    return places + [f"the file {sources.file}"] * bool(sources.file)
