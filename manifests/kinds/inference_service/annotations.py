"""Headrace's own annotations, and a word on each of the others that would have had an effect."""

import re
from collections.abc import Collection
from typing import get_args

from headrace_core.errors import BadField, FieldPath, closest
from manifests.kinds.inference_service.key_sources import (
    FILE_ANNOTATION,
    KEY_ANNOTATIONS,
    SECRET_ANNOTATION,
)
from manifests.kinds.inference_service.knative import KNATIVE
from manifests.kinds.inference_service.runtime import RUNTIME_ANNOTATION
from manifests.kinds.inference_service.scaling import CLASS_ANNOTATION
from manifests.kinds.inference_service.schema import Metadata, Predictor
from manifests.render.hardware import NETWORK_TIER, TIERS
from manifests.spec import EngineName

ENGINE = "headrace.dev/engine"
NODE_WAIT = "headrace.dev/node-wait-seconds"
ROUTING = "headrace.dev/routing"
CACHE_PER_KEY = "headrace.dev/cache-per-key"
STOP = "serving.kserve.io/stop"
STORAGE_SECRET = "serving.kserve.io/storageSecretName"
_MODE = "serving.kserve.io/deploymentMode"
_CHOICES = {
    ENGINE: get_args(EngineName),
    ROUTING: ("prefix", "least-loaded"),
    CACHE_PER_KEY: ("true", "false"),
    NETWORK_TIER: TIERS,
}
_OURS = (*_CHOICES, NODE_WAIT, SECRET_ANNOTATION, FILE_ANNOTATION, RUNTIME_ANNOTATION)
READ = (*_OURS, *KEY_ANNOTATIONS, STOP, STORAGE_SECRET, CLASS_ANNOTATION, _MODE)
_RESTART_NOTHING = (STOP, NODE_WAIT, ROUTING, CACHE_PER_KEY, *KEY_ANNOTATIONS)
_IGNORED = {
    r"serving\.kserve\.io/enable-(prometheus-scraping|metric.*)": "scrape the replicas' /metrics",
    r"serving\.kserve\.io/gke-accelerator": "put cloud.google.com/gke-accelerator in nodeSelector",
    r"serving\.kserve\.io/s3-.*": "it belongs on the Secret with the S3 keys",
    r"storage\.kserve\.io/readonly": "the weights are always read-only",
    r"opendatahub\.io/connections": "name the Secret in storage.key",
    r"(serving|storage)\.kserve\.io/.*": "it speaks to KServe's controller",
    r"(?!internal)[\w.]*knative[\w.]*/.*": "there is no Knative here",
}
# Written by tools for their own books, or for people.
_INERT = re.compile(
    r"[^/]*|internal\..*|(.*\.)?"
    r"(argoproj\.io|fluxcd\.io|helm\.sh|k8s\.io|kapp\.k14s\.io|openshift\.io|opendatahub\.io"
    r"|(kubectl|app|config)\.kubernetes\.io)/.*"
)
# Most labels only sort objects. These make a webhook or a scheduler act on a pod.
_ACTIVE_LABEL = re.compile(r".*(istio\.io|kueue\.x-k8s\.io|workload\.identity|kai\.scheduler)/.*")
_MEANT_FOR_KEYS = re.compile(r"headrace.*api.?key", re.IGNORECASE)
_VISIBILITY = ("networking.kserve.io/visibility", "networking.knative.dev/visibility")


def for_pods(annotations: dict[str, str]) -> dict[str, str]:
    return {
        name: value
        for name, value in annotations.items()
        if not name.startswith(KNATIVE) and name not in _RESTART_NOTHING
    }


def validate_own_annotation(name: str, value: str, allowed: Collection[str], at: FieldPath) -> None:
    if name.startswith("headrace.dev/") and name not in allowed:
        meant = closest(name, allowed)
        raise BadField(at, f"unknown annotation; did you mean {meant}?" if meant else "unknown")
    if name == NODE_WAIT and not re.fullmatch("[0-9]{1,9}", value):
        raise BadField(at, f"must be a whole number of seconds, not {value!r}")
    if name in _CHOICES and value not in _CHOICES[name]:
        raise BadField(at, f"must be one of {', '.join(_CHOICES[name])}, not {value!r}")


def validate_annotations(metadata: Metadata, predictor: Predictor, warnings: list[str]) -> None:
    for place, part in ((("metadata",), metadata), (("spec", "predictor"), predictor)):
        for kind, names in (
            ("labels", part.labels),
            ("annotations", part.annotations.keys() - {*_OURS}),
        ):
            for name in filter(_MEANT_FOR_KEYS.match, names):
                problem = (
                    f"would leave the service open; write {SECRET_ANNOTATION} under annotations"
                )
                raise BadField((*place, kind, name), problem)
    stranded = [
        n for n in metadata.labels if _ACTIVE_LABEL.fullmatch(n) and n not in predictor.labels
    ]
    for name, value in (metadata.annotations | predictor.annotations).items():
        on_pods = name in predictor.annotations
        at = (*(("spec", "predictor") if on_pods else ("metadata",)), "annotations", name)
        validate_own_annotation(name, value, _OURS, at)
        if (name, value) == (_MODE, "ModelMesh"):
            warnings.append(f"{name} ModelMesh is ignored: the service gets replicas of its own")
        if name in READ or name.startswith(KNATIVE):
            continue
        if why := next((why for rule, why in _IGNORED.items() if re.fullmatch(rule, name)), None):
            warnings.append(f"{name} is ignored: {why}")
        elif not on_pods and not _INERT.fullmatch(name):
            stranded.append(name)
    if stranded:
        warnings.append(
            f"{', '.join(stranded)}: not copied to the pods; "
            "what they need goes under predictor.annotations or predictor.labels"
        )
    warnings += [
        f"{name} is ignored: whoever reaches the gateway reaches this service; give it API keys"
        for name in _VISIBILITY
        if metadata.labels.get(name) == "cluster-local"
    ]
