"""Reads what Kubeflow's kinds share, and edits a rank's pod template."""

import re
from collections.abc import Mapping
from pathlib import Path

from headrace.training.job import JobPolicy, RestartPolicy, RunTarget
from headrace.training.schema import PodTemplate, ReplicaSpec, RunPolicy
from headrace_core.errors import BadField, FieldPath
from headrace_core.kube.objects import Object
from manifests.accelerators import tpu_hosts, validate_resources
from manifests.parse.merge import env_items, with_default_env, with_main_container

_SCRIPTS = Path(__file__).parents[1] / "scripts"


def read_template(
    template: PodTemplate, main_name: str, at: FieldPath, target: RunTarget, ranks: int
) -> Object:
    """Returns a pod template with the main container first. `ranks` counts the job's."""
    spec, at = template.spec.to_object(), (*at, "spec")
    if not (containers := spec.pop("containers", [])):
        raise BadField((*at, "containers"), "is missing; add one, with an image and a command")
    index = next((i for i, c in enumerate(containers) if c.get("name") == main_name), 0)
    main = {field: value for field, value in containers.pop(index).items() if value != []}
    if not main.get("image") and not target.local:
        raise BadField((*at, "containers", index, "image"), "is missing; add it")
    validate_resources(main.get("resources", {}), (*at, "containers", index, "resources"))
    require_full_tpu_slice(main, spec, (*at, "nodeSelector"), ranks)
    spec["containers"] = [main | {"name": main.get("name") or main_name}, *containers]
    metadata = {"labels": template.metadata.labels, "annotations": template.metadata.annotations}
    return {"metadata": metadata, "spec": spec}


def require_full_tpu_slice(main: Object, spec: Object, at: FieldPath, ranks: int) -> None:
    """Refuses a TPU job that does not have one pod for each host of its slice."""
    if (hosts := tpu_hosts(main, spec.get("nodeSelector", {}), at)) not in (None, ranks):
        problem = f"this TPU slice has {hosts} host(s), and the job {ranks} pod(s)"
        raise BadField(at, f"{problem}; each pod must be one of its hosts")


def read_restart(spec: ReplicaSpec, default: RestartPolicy, warnings: list[str]) -> RestartPolicy:
    """Returns a role's restart policy, or the default of its kind."""
    if spec.restart_policy == "Always":
        warnings.append("restartPolicy Always is read as OnFailure: a rank that succeeds is done")
        return "OnFailure"
    return spec.restart_policy or default


def read_policy(run: RunPolicy, warnings: list[str]) -> JobPolicy:
    """Converts Kubeflow's `runPolicy`."""
    if run.scheduling_policy:
        warnings.append("schedulingPolicy is ignored: Headrace starts and stops the gang itself")
    return JobPolicy(
        max_retries=JobPolicy.max_retries if run.backoff_limit is None else run.backoff_limit,
        deadline_s=run.active_deadline_seconds,
        keep_s=run.ttl_seconds_after_finished,
        clean=run.clean_pod_policy or "None",
    )


def validate_process_count(value: str, at: FieldPath) -> str:
    """Returns a value for torchrun's `--nproc-per-node`, or raises `BadField`."""
    if not re.fullmatch("auto|cpu|gpu|xpu|[1-9][0-9]{0,3}", value):
        raise BadField(at, f"must be auto, cpu, gpu or a whole number from 1, not {value!r}")
    return value


def with_env(template: Object, values: Mapping[str, object]) -> Object:
    """Returns the template with variables added to its main container."""
    main = with_default_env(template["spec"]["containers"][0], env_items(values))
    return template | {"spec": with_main_container(template["spec"], main)}


def with_fields(template: Object, **fields: object) -> Object:
    """Returns the template with these fields set on its main container."""
    spec = template["spec"]
    return template | {"spec": with_main_container(spec, spec["containers"][0] | fields)}


def with_volume(template: Object, name: str, source: Object, path: str) -> Object:
    """Returns the template with a volume at `path`, unless the user has mounted one there."""
    mounts = template["spec"]["containers"][0].get("volumeMounts", [])
    if any(str(mount.get("mountPath")).rstrip("/") == path for mount in mounts):
        return template
    mount = {"name": f"headrace-{name}", "mountPath": path}
    template = with_fields(template, volumeMounts=[*mounts, mount])
    volumes = [*template["spec"].get("volumes", []), {"name": mount["name"], **source}]
    return template | {"spec": template["spec"] | {"volumes": volumes}}


def with_files(template: Object, job: str, path: str) -> Object:
    """Returns the template with the job's `files_config_map` mounted at `path`."""
    source = {"configMap": {"name": f"{job}-config", "defaultMode": 0o555}}
    return with_volume(template, "files", source, path)


def files_config_map(job: str, files: dict[str, str]) -> Object:
    metadata = {"name": f"{job}-config"}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": files}


def secret_object(name: str, entries: dict[str, str]) -> Object:
    return {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": entries}


def script(name: str) -> dict[str, str]:
    """Returns one of the programs in scripts/ as a ConfigMap entry."""
    return {name: (_SCRIPTS / name).read_text()}
