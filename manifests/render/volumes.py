"""Where a pod keeps its weights and scratch files."""

from typing import NamedTuple

from headrace_core.kube.objects import Object
from manifests.parse.uri import ClaimUri, FolderUri, parse_uri
from manifests.render.credentials import Credentials
from manifests.render.settings import Settings
from manifests.spec import ServiceSpec

CACHE_PATH = "/var/cache/headrace"
CA_PATH = "/etc/headrace/ca"


class Volume(NamedTuple):
    name: str
    source: Object
    mount: Object

    def in_pod(self) -> Object:
        return {"name": f"headrace-{self.name}", **self.source}

    def in_container(self) -> Object:
        return {"name": f"headrace-{self.name}", **self.mount}


SHARED_MEMORY = Volume("shm", {"emptyDir": {"medium": "Memory"}}, {"mountPath": "/dev/shm"})
SCRATCH = Volume("tmp", {"emptyDir": {}}, {"mountPath": "/tmp"})


def ca_volumes(credentials: Credentials) -> list[Volume]:
    source = {"configMap": {"name": credentials.ca_config_map}}
    mount = {"mountPath": CA_PATH, "readOnly": True}
    return [Volume("ca", source, mount)] if credentials.ca_config_map else []


class WeightVolumes(NamedTuple):
    volumes: list[Volume]  # the cache first, if there is one
    uri: str  # as the replica sees it
    pulls: list[str]  # the replica's options that pull into the cache, and link from there


def weight_volumes(service: ServiceSpec, settings: Settings) -> WeightVolumes:
    volumes, pulls, uri = [], [], service.storage_uri or ""
    claims: dict[str, str] = {}  # the kubelet hangs on a pod that has one claim as two volumes
    for index, (path, source) in enumerate(service.sources):
        name, is_model = f"models-{index}" if index else "models", bool(uri) and not index
        match parse_uri(source):
            case ClaimUri(claim, folder):
                held = {"persistentVolumeClaim": {"claimName": claim, "readOnly": True}}
                mount = {"mountPath": path, "readOnly": True} | (
                    {"subPath": folder} if folder else {}
                )
                volumes.append(Volume(claims.setdefault(claim, name), held, mount))
                uri = path if is_model else uri
            case FolderUri() if is_model:
                pass
            case _:
                volumes.append(Volume(name, {"emptyDir": {}}, {"mountPath": path}))
                pulls.append(f"--link-dir={path}" if is_model else f"--mount={path}={source}")
    if pulls:
        # On disk, never tmpfs: there the weights would count against the memory limit.
        cache: Object = {"emptyDir": {}}
        if settings.node_cache:
            path = f"{settings.node_cache.rstrip('/')}/{service.namespace}"
            cache = {"hostPath": {"path": path, "type": "DirectoryOrCreate"}}
        volumes.insert(0, Volume("cache", cache, {"mountPath": CACHE_PATH}))
    return WeightVolumes(volumes, uri, pulls)


def cache_opener(cache: Volume, image: str) -> Object:
    """The kubelet makes a host folder for root alone; this opens it to the replicas' group."""
    return {
        "name": "headrace-cache",
        "image": image,
        "command": ["chmod", "0770", CACHE_PATH],
        "volumeMounts": [cache.in_container()],
        "securityContext": {
            "runAsUser": 0,
            "runAsNonRoot": False,
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
        },
    }
