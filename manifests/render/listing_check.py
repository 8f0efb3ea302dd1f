"""Renders the pod that lists a model's files before any replica of it is given a GPU.

It is a pod because the autoscaler has neither a service's credentials nor its network. It runs
Headrace's own small image on any node, and so waits for no node with GPUs and no engine's image.
"""

from headrace_core.kube.objects import Object
from manifests import names
from manifests.parse.command_line import escape_variables, flag_value
from manifests.parse.vllm_config import CONFIG_FLAG
from manifests.render.settings import Settings
from manifests.render.without_gpus import deployment_spec, pod_without_gpus
from manifests.spec import ServiceSpec

_SWITCHED_OFF = {"name": names.LISTING_CHECK_VARIABLE, "value": "false"}
_CREDENTIAL_VOLUMES = ("secret", "configMap", "projected", "csi", "downwardAPI")


def wants_listing_check(service: ServiceSpec, replica_template: Object) -> bool:
    """Returns whether a replica would hold GPUs while it finds what a listing alone can show."""
    container = replica_template["spec"]["containers"][0]
    return (
        service.gpus > 0
        and service.loads_weights
        and any(arg.startswith("--link-dir=") for arg in container["args"])  # it is downloaded
        # That file may change which files are needed, and be in a volume that this pod lacks.
        and flag_value(service.engine_args, CONFIG_FLAG) is None
        and _SWITCHED_OFF not in container["env"]
    )


def listing_check_deployment_spec(
    service: ServiceSpec, revision: str, replica_template: Object, settings: Settings
) -> Object:
    """Returns the spec of the Deployment whose pod checks the model of a revision."""
    pod = pod_without_gpus(replica_template["spec"])
    pod.pop("initContainers", None)
    # Only nodes with GPUs have that runtime. Any other may be a sandbox, which must stay.
    if pod.get("runtimeClassName", "").startswith("nvidia"):
        del pod["runtimeClassName"]
    pod["volumes"] = [
        volume if volume.keys() & _CREDENTIAL_VOLUMES else {"name": volume["name"], "emptyDir": {}}
        for volume in pod["volumes"]
    ]
    (container,) = pod["containers"]
    for field in ("startupProbe", "livenessProbe", "imagePullPolicy"):
        container.pop(field, None)
    args = [
        "check-listing",
        f"--for={service.likely_engine}",
        f"--link-dir={service.weights_path}",
        f"--subfolder={service.subfolder}",
        "--cause-file=/dev/termination-log",
        "--",
        service.storage_uri or "",
    ]
    container["image"] = settings.image
    container["args"] = [*map(escape_variables, args), *service.engine_args]
    selector = {
        names.MANAGED_BY: "headrace",
        names.LISTING_CHECK_LABEL: names.shorten(service.name),
        names.REVISION_LABEL: revision,
    }
    return deployment_spec(replica_template, selector, pod)
