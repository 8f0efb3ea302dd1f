"""Real servers and models for the tests to run against."""

import os
from pathlib import Path

TESTBED = Path(os.environ.get("HEADRACE_TESTBED") or Path.home() / ".cache" / "headrace-testbed")
PROJECT = Path(__file__).parents[2]


def isolate():
    """Hides the user's credentials and cluster, and switches off libraries' outside calls."""
    prefixes = ("AWS_", "S3_", "HF_TOKEN", "KSERVE_OCI_", "REGISTRY_")
    prefixes += ("GOOGLE_", "GCE_", "AZURE_", "AZ_", "HEADRACE_WEIGHTS_")
    for name in [name for name in os.environ if name.startswith(prefixes)]:
        del os.environ[name]
    os.environ.update(
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        AWS_ENDPOINT_URL="http://127.0.0.1:1",
        DOCKER_CONFIG=str(Path(__file__).with_name("no_logins")),  # buildah needs the file to exist
        NO_GCE_CHECK="true",
        CLOUDSDK_CONFIG=os.devnull,
        STORAGE_EMULATOR_HOST="http://127.0.0.1:1",  # with it, Google's default chain is not asked
        AZURE_STORAGE_SERVICE_ENDPOINT="http://127.0.0.1:1",
        KUBECONFIG=os.devnull,
        VLLM_HOST_IP="127.0.0.1",
        VLLM_NO_USAGE_STATS="1",
        DO_NOT_TRACK="1",
        MINIO_UPDATE="off",
        MINIO_BROWSER="off",
        HF_HUB_DISABLE_TELEMETRY="1",
        HF_HUB_DISABLE_IMPLICIT_TOKEN="1",
        RAY_USAGE_STATS_ENABLED="0",
        GLOO_SOCKET_IFNAME="lo",
        CUDA_VISIBLE_DEVICES="",
    )
