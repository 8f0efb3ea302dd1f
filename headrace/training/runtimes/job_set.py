"""Gives a rank what a pod of a JobSet could read about itself: its index and its JobSet's names."""

import re
from collections.abc import Mapping

from headrace.training.runtimes.read import Runtime
from headrace_core.kube.objects import Object, dig
from manifests.parse.merge import env_items, with_default_env

_INDEX = "batch.kubernetes.io/job-completion-index"
_PREFIX = "jobset.sigs.k8s.io/"
_OWN_METADATA = re.compile(r"metadata\.(?:labels|annotations)\['(.+)'\]")
_MENTION = re.compile(rf"{re.escape(_PREFIX)}[\w-]+|{re.escape(_INDEX)}")


def hostname(job: str, group: str, index: int) -> str:
    return f"{job}-{group}-0-{index}"


def with_identity(
    template: Object, runtime: Runtime, job: str, group: str, index: int, coordinator: str
) -> Object:
    """Returns the template with values in the place of references to JobSet's metadata."""
    values = {
        _INDEX: str(index),
        f"{_PREFIX}jobset-name": job,
        f"{_PREFIX}replicatedjob-name": group,
        f"{_PREFIX}replicatedjob-replicas": "1",
        f"{_PREFIX}job-index": "0",
    }
    if coordinator:
        values[f"{_PREFIX}coordinator"] = coordinator
    # Nothing in a built-in runtime reads the index, and their pods stay as they were released.
    defaults = {} if runtime.entry.source == "built-in" else {"JOB_COMPLETION_INDEX": index}

    def resolved(container: Object) -> Object:
        if not (defaults or container.get("env")):
            return container
        container = with_default_env(container, env_items(defaults))
        return container | {"env": [_resolve(variable, values) for variable in container["env"]]}

    pod = template["spec"]
    lists = {f: list(map(resolved, pod[f])) for f in ("initContainers", "containers") if f in pod}
    return template | {"spec": pod | lists}


def _resolve(variable: Object, values: Mapping[str, str]) -> Object:
    path = _OWN_METADATA.fullmatch(str(dig(variable, "valueFrom", "fieldRef", "fieldPath")))
    if path and path[1] in values:
        return {"name": variable["name"], "value": values[path[1]]}
    return variable


def unresolved_warnings(template: Object) -> list[str]:
    """Warns of each label of a JobSet that a pod's spec still names, as in an affinity."""
    return [
        f"the pods have no {name}, since no JobSet is made; their labels are headrace.dev/job "
        "and headrace.dev/rank"
        for name in _MENTION.findall(repr(template["spec"]))
    ]
