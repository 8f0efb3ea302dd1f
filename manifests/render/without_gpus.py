"""Turns a replica's pod into one that has its credentials and its rights, and none of its GPUs."""

from headrace_core.kube.objects import Object, dig
from manifests import names
from manifests.parse.merge import deduplicate
from manifests.render.pod import SIDECAR, puller_resources

PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
# The rest of a replica's pod is about where it runs, and what it runs beside.
_POD_FIELDS = (
    "automountServiceAccountToken",
    "dnsConfig",
    "dnsPolicy",
    "enableServiceLinks",
    "hostAliases",
    "hostPID",
    "hostUsers",
    "imagePullSecrets",
    "runtimeClassName",
    "securityContext",
    "serviceAccountName",
    "shareProcessNamespace",
    "tolerations",
)
_CLAIMED_VOLUMES = ("persistentVolumeClaim", "ephemeral")  # they may attach to one node only
_REPLICA_LABELS = (names.SERVICE_LABEL, names.REVISION_LABEL, names.KSERVE_SERVICE_LABEL)
_GPU_ANNOTATIONS = (names.CLAIMED_GPUS_ANNOTATION, names.FABRIC_ANNOTATION)


def deployment_spec(replica_template: Object, selector: dict[str, str], pod: Object) -> Object:
    """Returns the spec of a Deployment of one such pod, with the replica's other labels."""
    metadata = replica_template["metadata"]
    dropped = {*_REPLICA_LABELS, *_scheduling_labels(replica_template["spec"])}
    labels = {k: v for k, v in metadata["labels"].items() if k not in dropped}
    annotations = {k: v for k, v in metadata["annotations"].items() if k not in _GPU_ANNOTATIONS}
    return {
        "replicas": 1,
        "revisionHistoryLimit": 1,
        "strategy": {"type": "Recreate"},  # two pods would need the disk twice
        "selector": {"matchLabels": selector},
        "template": {
            "metadata": {"labels": labels | selector, "annotations": annotations},
            "spec": pod,
        },
    }


def pod_without_gpus(replica: Object) -> Object:
    """Returns the spec of a pod whose one container is the replica's `headrace serve`."""
    init_containers = replica.get("initContainers", [])
    sidecar = next((c for c in init_containers if c["name"] == SIDECAR), None)
    container = _container(sidecar or replica["containers"][0], replica["containers"][0])
    ours = [c for c in init_containers if c["name"].startswith("headrace-")]
    mounted = {mount["name"] for c in (container, *ours) for mount in c.get("volumeMounts", [])}
    spec = {field: replica[field] for field in _POD_FIELDS if field in replica} | {
        "containers": [container],
        "terminationGracePeriodSeconds": 5,
        "volumes": [
            _unclaimed(volume) for volume in replica["volumes"] if volume["name"] in mounted
        ],
    }
    return spec | {"initContainers": ours} if ours else spec


def _scheduling_labels(replica: Object) -> set[str]:
    """Returns the labels by which a replica is placed beside other pods, or apart from them.

    Another pod that had them could keep the replicas off its node.
    """
    terms = list(replica.get("topologySpreadConstraints") or [])
    for kind in ("podAffinity", "podAntiAffinity"):
        terms += dig(replica, "affinity", kind, REQUIRED) or []
        preferred = dig(replica, "affinity", kind, PREFERRED) or []
        terms += [dig(item, "podAffinityTerm") for item in preferred]
    labels: set[str] = set()
    for term in terms:
        labels.update(dig(term, "labelSelector", "matchLabels") or {})
        labels.update(item["key"] for item in dig(term, "labelSelector", "matchExpressions") or [])
    return labels


def _unclaimed(volume: Object) -> Object:
    """Replaces a claim by an empty folder, since the cache may be on it and must be writable."""
    return {"name": volume["name"], "emptyDir": {}} if volume.keys() & _CLAIMED_VOLUMES else volume


def _container(serve: Object, main: Object) -> Object:
    # A CUDA image would otherwise be shown every GPU of the node.
    no_gpus = {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}
    kept = {
        k: v for k, v in serve.items() if k not in ("lifecycle", "restartPolicy", "volumeDevices")
    }
    return kept | {
        "name": names.MODEL_CONTAINER,
        "env": deduplicate([*serve["env"], no_gpus]),
        "resources": puller_resources(main, memory_request="256Mi"),
    }
