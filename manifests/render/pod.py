"""A service's pod: our replica, or the user's own server with our replica beside it."""

from collections.abc import Sequence
from dataclasses import dataclass

from headrace_core.kube.objects import Object
from manifests.accelerators import TPU, accelerators
from manifests.names import MODEL_CONTAINER, MODELS_PATH, REPLICA_PORT_NAME, selector
from manifests.parse.merge import last_wins, variables, with_variables
from manifests.render import volumes as disks
from manifests.render.credentials import Credentials, service_account
from manifests.render.hardware import tpu_variables, with_accelerators
from manifests.render.settings import Settings
from manifests.spec import EngineName, ServiceSpec

_GRACE_PAST_TIMEOUT_S = 30
_PORT = 8080
_SIDECAR_PORT = 9080
_SIDECAR_RESOURCES = {"requests": {"cpu": "50m", "memory": "128Mi"}, "limits": {"memory": "1Gi"}}
_STORAGE_PREFIXES = ("AWS_", "aws", "S3_", "HF_")
# These describe KServe's server. The replica brings its own.
_REPLACED = ("ports", "startupProbe", "readinessProbe", "livenessProbe", "terminationMessagePath")


@dataclass(frozen=True)
class PodContext:
    """What a pod depends on besides its manifest."""

    settings: Settings
    credentials: Credentials
    token_digest: str = ""
    nodes: Sequence[Object] = ()  # for a service that wants their fabric


def pod_spec(service: ServiceSpec, context: PodContext) -> Object:
    settings = context.settings
    weights = disks.weight_volumes(service, settings)
    own = [disks.SCRATCH, *disks.ca_volumes(context.credentials)]
    pod = {k: v for k, v in service.pod.items() if k not in ("labels", "annotations")}
    before = list(pod.get("initContainers", []))
    if settings.node_cache and weights.pulls:
        before.insert(0, disks.cache_opener(weights.volumes[0], settings.image))
    if service.custom:
        before.append(_sidecar(service, context, weights, own))
        main = _users_server(service, [*weights.volumes, disks.SHARED_MEMORY])
    else:
        main = _replica(service, context, weights, [*own, disks.SHARED_MEMORY])
    if TPU in accelerators(main) and service.pods == 1:
        main = with_variables(main, variables(tpu_variables(service.name, 0, ["localhost"])))

    grace_s = service.timeout_s + _GRACE_PAST_TIMEOUT_S
    ours = (volume.in_pod() for volume in [*weights.volumes, *own, disks.SHARED_MEMORY])
    secrets = [{"name": name} for name in settings.pull_secrets]
    spec = _defaults(service, settings) | pod
    spec |= {
        "containers": [main, *pod.get("containers", [])],
        "initContainers": before,
        "tolerations": pod.get("tolerations", settings.tolerations),
        "volumes": [*pod.get("volumes", []), *last_wins(ours)],
        "imagePullSecrets": last_wins([*secrets, *pod.get("imagePullSecrets", [])]),
        "serviceAccountName": service_account(service, settings),
        "terminationGracePeriodSeconds": max(grace_s, pod.get("terminationGracePeriodSeconds", 0)),
    }
    spec = with_accelerators(spec)
    return {name: value for name, value in spec.items() if value not in ("", [], {})}


def _defaults(service: ServiceSpec, settings: Settings) -> Object:
    spread = {
        "maxSkew": 1,
        "topologyKey": "kubernetes.io/hostname",
        "whenUnsatisfiable": "ScheduleAnyway",
        "labelSelector": {"matchLabels": selector(service.name)},
    }
    return {
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,  # a Service named vllm would set VLLM_PORT
        "nodeSelector": settings.node_selector,
        "topologySpreadConstraints": [spread],
    }


def _replica(
    service: ServiceSpec, context: PodContext, weights: disks.WeightVolumes, own: list[disks.Volume]
) -> Object:
    settings = context.settings
    on_vllm = service.gpus or _engine(service) == "vllm"
    image = settings.vllm_image if on_vllm else settings.cpu_image
    if service.engine == "synthetic":
        image = settings.image
    written = {k: v for k, v in service.container.items() if k not in _REPLACED}
    container = _serving(
        service, context, weights, own, written, _PORT, ["--gang"] * (service.pods > 1)
    )
    # torch would start a thread for each core of the node, whatever the pod may use.
    cores = {"resourceFieldRef": {"resource": "limits.cpu"}}
    if not service.gpus:
        container["env"] = last_wins(
            [{"name": "OMP_NUM_THREADS", "valueFrom": cores}, *container["env"]]
        )
    if (sizes := service.parallelism) and service.engine != "synthetic":
        container["args"] += [f"--tensor-parallel-size={sizes.tensor}"]
        container["args"] += [f"--pipeline-parallel-size={sizes.pipeline}"]
    if service.pods > 1:  # other ranks reach its vLLM here, whatever the settings say
        own_ip = {"name": "VLLM_HOST_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}
        container["env"] = last_wins([*container["env"], own_ip, *written.get("env", [])])
    container["lifecycle"] = _pre_stop(_PORT) | written.get("lifecycle", {})
    return {"image": image, **container, "name": MODEL_CONTAINER}


def _engine(service: ServiceSpec) -> EngineName:
    return "vllm" if service.parallelism and service.engine == "auto" else service.engine


def _sidecar(
    service: ServiceSpec, context: PodContext, weights: disks.WeightVolumes, own: list[disks.Volume]
) -> Object:
    """It starts first, and its start-up probe holds the server back until the weights are in."""
    theirs = service.container
    server_port = _server_port(service)
    inherited = {
        "env": [v for v in theirs.get("env", []) if v["name"].startswith(_STORAGE_PREFIXES)],
        "envFrom": theirs.get("envFrom", []),
    }
    port = _SIDECAR_PORT + (server_port == _SIDECAR_PORT)
    upstream = [f"--upstream=http://127.0.0.1:{server_port}"]
    if not weights.pulls:  # then only the server needs to see them
        weights = weights._replace(uri="")
    return _serving(service, context, weights, own, inherited, port, upstream) | {
        "name": "headrace",
        "image": context.settings.image,
        "restartPolicy": "Always",
        "resources": _SIDECAR_RESOURCES,
        "startupProbe": _probe("/pulled", period_s=1, failures=86_400),
        # Kubernetes signals a sidecar last, and the drain has to come first.
        "lifecycle": _pre_stop(port, "--signal"),
    }


def _users_server(service: ServiceSpec, volumes: list[disks.Volume]) -> Object:
    theirs = service.container
    port = _SIDECAR_PORT + (_server_port(service) == _SIDECAR_PORT)
    env = [
        {"name": "STORAGE_URI", "value": MODELS_PATH}
        if v["name"] == "STORAGE_URI" and volumes[1:]
        else v
        for v in theirs.get("env", [])
    ]
    wait_for_drain = {"preStop": {"httpGet": {"path": "/drained", "port": port}}}
    return {"terminationMessagePolicy": "FallbackToLogsOnError", **theirs} | {
        "name": MODEL_CONTAINER,
        "env": env,
        "volumeMounts": _mounts(volumes, theirs),
        "lifecycle": theirs.get("lifecycle", {}) | wait_for_drain,
    }


def _server_port(service: ServiceSpec) -> int:
    ports = service.container.get("ports")
    return int(ports[0]["containerPort"]) if ports else _PORT


def _serving(
    service: ServiceSpec,
    context: PodContext,
    weights: disks.WeightVolumes,
    own: list[disks.Volume],
    written: Object,
    port: int,
    options: list[str],
) -> Object:
    """A container that runs `headrace serve`, over the fields that the manifest wrote."""
    options = [*options, "--host=0.0.0.0", f"--port={port}", "--cause-file=/dev/termination-log"]
    options += weights.pulls
    gpus = 0 if service.custom or service.engine == "synthetic" else service.gpus
    args = service.serve_args(*options, engine=_engine(service), gpus=gpus, uri=weights.uri)
    plain = {"HOME": "/tmp", "XDG_CACHE_HOME": disks.CACHE_PATH if weights.pulls else "/tmp/cache"}
    if context.credentials.ca_config_map:
        plain["AWS_CA_BUNDLE"] = f"{disks.CA_PATH}/cabundle.crt"
    if context.token_digest:
        plain["HEADRACE_TOKEN_DIGEST"] = context.token_digest
    env = [*variables(context.settings.env), *context.credentials.env, *variables(plain)]
    return {"terminationMessagePolicy": "FallbackToLogsOnError", **written} | {
        "command": ["headrace"],
        # Kubernetes expands $(NAME). The engine's flags may rely on that, and names must not.
        "args": [arg.replace("$", "$$") for arg in args] + list(service.engine_args),
        "env": last_wins([*env, *written.get("env", [])]),
        "ports": [{"name": REPLICA_PORT_NAME, "containerPort": port}],
        "volumeMounts": _mounts([*weights.volumes, *own], written),
        "securityContext": _restricted(service, written.get("securityContext", {})),
        # The replica answers /health while it pulls and loads, so a load may take any time.
        "startupProbe": _probe("/health", period_s=1, failures=600),
        # Half a minute outlasts any pause of a load. What is frozen would not drain, so it is
        # not given the pod's own grace period.
        "livenessProbe": _probe("/health", period_s=5, failures=6)
        | {"terminationGracePeriodSeconds": 2},
        "readinessProbe": _probe("/ready", period_s=1, failures=3),
    }


def _restricted(service: ServiceSpec, written: Object) -> Object:
    pod_level = service.pod.get("securityContext", {})
    defaults = {
        "allowPrivilegeEscalation": bool(written.get("privileged")),
        "capabilities": {"drop": ["ALL"]},
        "readOnlyRootFilesystem": True,
        "runAsNonRoot": (pod_level | written).get("runAsUser") != 0,
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    return {name: value for name, value in defaults.items() if name not in pod_level} | written


def _pre_stop(port: int, *options: str) -> Object:
    return {"preStop": {"exec": {"command": ["headrace", "pre-stop", str(port), *options]}}}


def _probe(path: str, period_s: int, failures: int) -> Object:
    return {
        "httpGet": {"path": path, "port": REPLICA_PORT_NAME},
        "periodSeconds": period_s,
        "timeoutSeconds": 5,
        "failureThreshold": failures,
    }


def _mounts(volumes: list[disks.Volume], written: Object) -> list[Object]:
    ours = [volume.in_container() for volume in volumes]
    return last_wins([*ours, *written.get("volumeMounts", [])], key="mountPath")
