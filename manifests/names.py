"""The names and labels by which Headrace finds its objects again. They are a stored format."""

import hashlib
from typing import Literal

Group = Literal["serving.kserve.io", "headrace.dev"]

KSERVE_GROUP: Group = "serving.kserve.io"
OWN_GROUP: Group = "headrace.dev"
SYSTEM_NAMESPACE = "headrace-system"
GATEWAY = "headrace-gateway"
AUTOSCALER = "headrace-autoscaler"
TOKEN_SECRET = "headrace-token"
SETTINGS = "headrace-settings"
JOB_CONTROLLER = "headrace-jobs"
JOB_PRIORITY = "headrace-training"

MANAGED_BY = "app.kubernetes.io/managed-by"
PART_OF = "app.kubernetes.io/part-of"
COMPONENT = "app.kubernetes.io/name"
SERVICE_LABEL = "headrace.dev/service"
REVISION_LABEL = "headrace.dev/revision"
GANG_LABEL = "headrace.dev/gang"
RECORD_ANNOTATION = "headrace.dev/record"
MAIN_ANNOTATION = "kubectl.kubernetes.io/default-container"
FABRIC_ANNOTATION = "headrace.dev/fabric"

MODEL_CONTAINER = "kserve-container"
REPLICA_PORT_NAME = "replica"
MODELS_PATH = "/mnt/models"


def shorten(name: str, suffix: str = "", limit: int = 63) -> str:
    """`name` and `suffix`, with the name cut and hashed if together they are too long."""
    if len(name + suffix) <= limit:
        return name + suffix
    digest = hashlib.sha256(name.encode()).hexdigest()[:8]
    return f"{name[: limit - len(suffix) - 9].rstrip('-')}-{digest}{suffix}"


def predictor_name(name: str) -> str:
    return shorten(name, "-predictor")


def selector(name: str) -> dict[str, str]:
    return {MANAGED_BY: "headrace", SERVICE_LABEL: shorten(name)}
