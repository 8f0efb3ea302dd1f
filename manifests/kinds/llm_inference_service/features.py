"""Turns adapters, parallelism, KV offloading and tracing into vLLM's flags and a pod's volumes."""

import json
import re
from dataclasses import dataclass, field

from headrace_core.errors import BadField, FieldPath
from headrace_core.kube.objects import Object
from headrace_core.units import parse_quantity
from manifests.kinds.llm_inference_service.schema import FileSystem, LlmSpec
from manifests.parse.merge import env_items
from manifests.parse.uri import validate_uri
from manifests.spec import Mount

_MAX_ADAPTERS = 100
_PARALLELISM_PATH: FieldPath = ("spec", "parallelism")
_OFFLOADING_PATH: FieldPath = ("spec", "kvCacheOffloading")


@dataclass
class Features:
    """What the fields of a spec add to its server."""

    flags: dict[str, list[str]] = field(default_factory=dict)  # the values, by the flag's name
    env: list[Object] = field(default_factory=list)
    volumes: list[Object] = field(default_factory=list)
    volume_mounts: list[Object] = field(default_factory=list)
    adapters: list[Mount] = field(default_factory=list)
    is_gang: bool = False
    replicas_per_group: int = 1  # of ours, for each of KServe's data-parallel groups


def read_features(spec: LlmSpec, name: str, local: bool, warnings: list[str]) -> Features:
    """Raises `BadField`. With `local` there is no pod, and so no volume."""
    features = Features()
    _add_adapters(spec, features)
    _add_parallelism(spec, features, warnings)
    _add_offloading(spec, features, local, warnings)
    if tracing := spec.tracing:
        features.flags["otlp-traces-endpoint"] = [tracing.exporter_endpoint]
        features.env = env_items(
            {
                "OTEL_SERVICE_NAME": name,
                "OTEL_EXPORTER_OTLP_ENDPOINT": tracing.exporter_endpoint,
                "OTEL_TRACES_EXPORTER": tracing.exporter,
                "OTEL_TRACES_SAMPLER": tracing.sampler,
                "OTEL_TRACES_SAMPLER_ARG": tracing.sampler_arg,
            }
        )
    return features


def _add_adapters(spec: LlmSpec, features: Features) -> None:
    lora, path = spec.model.lora, ("spec", "model", "lora", "adapters")
    if len(lora.adapters) > _MAX_ADAPTERS:
        raise BadField(path, f"has more than the limit of {_MAX_ADAPTERS}; split the service")
    folders: dict[str, str] = {}
    for index, adapter in enumerate(lora.adapters):
        name, name_path = adapter.name, (*path, index, "name")
        if not re.fullmatch(r"\w[\w./:@+-]{0,199}", name, re.ASCII):
            raise BadField(name_path, f"must be letters, digits and any of ./:@+-_, not {name!r}")
        folder = "/mnt/lora/" + re.sub(r"[^\w.-]", "-", name)
        if name == spec.model.name or folder in folders.values():
            raise BadField(name_path, f"{name} is the model's or another adapter's; rename it")
        folders[name] = folder
        features.adapters.append(Mount(folder, validate_uri(adapter.uri, (*path, index, "uri"))))
    sizes = {
        "max-lora-rank": lora.max_rank,
        "max-loras": lora.max_adapters or len(folders),
        "max-cpu-loras": lora.max_cpu_adapters,
    }
    if not lora.max_cpu_adapters and 0 < (lora.max_adapters or 0) < len(folders):
        sizes["max-cpu-loras"] = len(folders)  # KServe's default; vLLM's is --max-loras
    if folders:
        features.flags["enable-lora"] = []
        features.flags["lora-modules"] = [f"{name}={folder}" for name, folder in folders.items()]
    features.flags |= {flag: [str(size)] for flag, size in sizes.items() if size}


def _add_parallelism(spec: LlmSpec, features: Features, warnings: list[str]) -> None:
    sizes, data, data_local = spec.parallelism, spec.parallelism.data, spec.parallelism.data_local
    if bool(data) != bool(data_local):
        raise BadField(_PARALLELISM_PATH, "data and dataLocal come together; add the other")
    if data and sizes.pipeline:
        raise BadField((*_PARALLELISM_PATH, "pipeline"), "cannot be combined with data; keep one")
    if spec.worker and not data and not sizes.pipeline:
        raise BadField(
            ("spec", "worker"), "needs parallelism.pipeline or parallelism.data; add one"
        )
    if sizes.expert:
        features.flags["enable-expert-parallel"] = []
    if sizes.data_rpc_port:
        warnings.append("parallelism.dataRPCPort is ignored: data-parallel ranks share one pod")
    features.is_gang = bool(spec.worker and sizes.pipeline)
    if features.is_gang:
        return  # its sizes are set for each rank
    flags = {"tensor-parallel-size": sizes.tensor, "pipeline-parallel-size": sizes.pipeline}
    if data and data_local:
        if data % data_local:
            problem = f"must be a multiple of dataLocal, {data_local}, not {data}"
            raise BadField((*_PARALLELISM_PATH, "data"), problem)
        flags |= {"tensor-parallel-size": sizes.tensor or 1, "data-parallel-size": data_local}
        if spec.worker:
            features.replicas_per_group = data // data_local
            warnings.append(
                f"each data-parallel group runs as {data // data_local} separate replica(s) of "
                f"{data_local} ranks, on as many GPUs in all; they use template and not worker, "
                "and experts are not spread across pods, so the model must fit in one"
            )
        elif data != data_local:
            warnings.append(f"without worker there is one pod, so it runs {data_local} data ranks")
    features.flags |= {flag: [str(size)] for flag, size in flags.items() if size}


def _add_offloading(spec: LlmSpec, features: Features, local: bool, warnings: list[str]) -> None:
    offloading = spec.kv_cache_offloading
    if not offloading:
        return
    if not offloading.cpu or parse_quantity(offloading.cpu) <= 0:
        raise BadField((*_OFFLOADING_PATH, "cpu"), "must be the RAM for KV blocks, such as 10Gi")
    tiers = []
    for index, tier in enumerate(offloading.secondary):
        name, storage = f"kv-cache-{index}", tier.file_system
        source = _tier_volume(storage, (*_OFFLOADING_PATH, "secondary", index, "fileSystem"))
        mount = {"name": name, "mountPath": f"/mnt/{name}"}
        if storage.pvc.ref and storage.pvc.ref.path:
            mount["subPath"] = storage.pvc.ref.path.strip("/")
        if local:
            warnings.append("kvCacheOffloading.secondary is ignored here: it needs a pod's volumes")
            continue
        features.volumes.append({"name": name, **source})
        features.volume_mounts.append(mount)
        tiers.append({"type": "fs", "root_dir": mount["mountPath"]})
    settings = {
        "spec_name": "TieringOffloadingSpec",
        "cpu_bytes_to_use": int(parse_quantity(offloading.cpu)),
        "eviction_policy": offloading.eviction_policy,
        "secondary_tiers": tiers,
    }
    config = {
        "kv_connector": "OffloadingConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": settings,
    }
    features.flags["kv-transfer-config"] = [json.dumps(config, separators=(",", ":"))]


def _tier_volume(storage: FileSystem, path: FieldPath) -> Object:
    sources: list[Object] = []
    if storage.empty_dir:
        sources.append({"emptyDir": {"sizeLimit": storage.empty_dir.size}})
    if storage.pvc.spec:
        sources.append({"ephemeral": {"volumeClaimTemplate": {"spec": storage.pvc.spec}}})
    if storage.pvc.ref:
        sources.append({"persistentVolumeClaim": {"claimName": storage.pvc.ref.name}})
    if len(sources) != 1:
        raise BadField(path, "needs exactly one of emptyDir, pvc.spec and pvc.ref")
    return sources[0]
