"""Adds KServe's conditions and addresses for this kind to the status that every service has."""

from headrace_core.kube.objects import Object, dig
from headrace_core.kube.pods import condition
from manifests.names import WORKLOAD_PORT, path_prefixes, published_name, service_name
from manifests.spec import ServiceSpec

CONFIG_NOT_FOUND, INVALID_CONFIG = "ConfigNotFound", "InvalidRenderedConfig"


def llm_status(
    manifest: Object, service: ServiceSpec | None, common: Object, external_url: str, now: str
) -> Object:
    """Returns the status to write. `service` is None if no manifest has ever been accepted."""
    by_type = {item["type"]: item for item in common["conditions"]}
    latest, workload = by_type["LatestDeploymentReady"], by_type["PredictorReady"]
    is_refused = latest.get("reason") in (CONFIG_NOT_FOUND, INVALID_CONFIG)
    sources = {
        "PresetsCombined": latest if is_refused else {"status": "True"},
        "MainWorkloadReady": workload,
        "WorkloadsReady": workload,
        "RouterReady": by_type["IngressReady"],
        "Ready": latest if is_refused else by_type["Ready"],
    }
    # Each part that the spec asks for is reported by what stands in for it.
    spec = service.merged_manifest["spec"] if service else {}
    parts = {
        "WorkerWorkloadReady": (("worker",), workload),
        "PrefillWorkloadReady": (("prefill",), workload),
        "SchedulerWorkloadReady": (("router", "scheduler"), sources["RouterReady"]),
        "ScalingReady": (("scaling",), sources["PresetsCombined"]),
        "PrefillScalingReady": (("prefill", "scaling"), sources["PresetsCombined"]),
    }
    sources |= {
        name: source for name, (path, source) in parts.items() if dig(spec, *path) is not None
    }
    for name, source in sources.items():
        previous = condition(manifest, name)
        since = (
            previous["lastTransitionTime"] if previous.get("status") == source["status"] else now
        )
        by_type[name] = source | {"type": name, "lastTransitionTime": since}
    status = {name: value for name, value in common.items() if name not in ("address", "url")}
    status["conditions"] = list(by_type.values())
    if not service or not service.publication:
        return status

    internal_url = f"{common['address']['url']}:{WORKLOAD_PORT}"
    model_name = service.publication.model_name
    prefixes = path_prefixes(service.namespace, service.name, model_name) if external_url else []
    urls = [*(external_url.rstrip("/") + prefix for prefix in prefixes), internal_url]
    names = [model_name, *service.adapters]
    names += [published_name(service.namespace, name) for name in names]
    revision = dig(common, "components", "predictor", "latestCreatedRevision")
    return status | {
        "url": urls[0],
        "addresses": [{"url": url, "models": [{"name": name} for name in names]} for url in urls],
        "workloads": {
            "primary": {"name": revision, "readyReplicas": common["readyReplicas"]},
            "service": {"kind": "Service", "name": service_name(service.kind, service.name)},
        },
        "appliedConfigs": [
            {"name": name, "namespace": namespace, "source": "UserRef"}
            for namespace, name in service.configs
        ],
    }
