"""Where a pod keeps its weights and scratch files."""

from typing import NamedTuple

from manifests.kube.credentials import Credentials
from manifests.kube.names import MODELS_PATH, Object
from manifests.kube.settings import Settings
from manifests.service import Service
from manifests.uri import ClaimUri, HubUri, S3Uri, parse_uri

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
    volumes: list[Volume]
    uri: str  # as the replica sees it
    pulled: bool  # into the cache, and then linked into MODELS_PATH


def weight_volumes(service: Service, settings: Settings) -> WeightVolumes:
    match parse_uri(service.storage_uri) if service.storage_uri else None:
        case ClaimUri(claim, path):
            source = {"persistentVolumeClaim": {"claimName": claim, "readOnly": True}}
            mount = {"mountPath": MODELS_PATH, "readOnly": True} | (
                {"subPath": path} if path else {}
            )
            return WeightVolumes([Volume("models", source, mount)], MODELS_PATH, pulled=False)
        case S3Uri() | HubUri():
            # On disk, never tmpfs: there the weights would count against the memory limit.
            cache: Object = {"emptyDir": {}}
            if settings.node_cache:
                path = f"{settings.node_cache.rstrip('/')}/{service.namespace}"
                cache = {"hostPath": {"path": path, "type": "DirectoryOrCreate"}}
            volumes = [
                Volume("cache", cache, {"mountPath": CACHE_PATH}),
                Volume("models", {"emptyDir": {}}, {"mountPath": MODELS_PATH}),
            ]
            return WeightVolumes(volumes, service.storage_uri or "", pulled=True)
    return WeightVolumes([], service.storage_uri or "", pulled=False)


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
