"""Decides what runs in the container `main`, and with which flags.

With a `command`, that runs. With only an `image`, `vllm serve` runs in it, as under KServe. Both
are custom containers. With neither, Headrace's own engine runs.
"""

import re
import shlex

from headrace_core.errors import BadField, FieldPath
from headrace_core.kube.objects import Object
from manifests.kinds.inference_service.server_inputs import ServerInputs, UnknownSetting
from manifests.kinds.llm_inference_service.features import Features
from manifests.kinds.llm_inference_service.schema import LlmSpec
from manifests.kinds.llm_inference_service.shell_words import split_words
from manifests.names import MODELS_PATH, WORKLOAD_PORT
from manifests.parse.command_line import flag_value, split_flags, without_flags
from manifests.parse.merge import with_default_env

ARGS_VARIABLE = "VLLM_ADDITIONAL_ARGS"
DEFAULT_IMAGE = "the vLLM image"  # stands for the installation's, which only rendering knows
_PROBES = ("startupProbe", "readinessProbe", "livenessProbe")
_PROBE_HANDLERS = {"httpGet", "exec", "tcpSocket", "grpc"}
_START_TIMEOUT_S = 600  # KServe's
_KSERVE_TLS = "/var/run/kserve/tls"
_KSERVE_TLS_FLAG = re.compile(
    rf"--ssl[-_][\w-]{{1,20}}[=\s\0]\s{{0,80}}[\"']?{_KSERVE_TLS}/[\w.]+[\"']?|--enable-ssl-refresh"
)
_BARE_JSON = re.compile(r"(--[\w.-]+=)?[\[{]")
_SHORT_FLAGS = {"tp": "tensor-parallel-size", "pp": "pipeline-parallel-size"}


def with_plain_args(main: Object, inputs: ServerInputs, path: FieldPath) -> Object:
    """Moves the words of VLLM_ADDITIONAL_ARGS into `args`, whose items a shell would split too."""
    env, variables = main.get("env", []), inputs.environment.variables
    names = [variable["name"] for variable in env]
    # A value of one word stays a reference, so that a variable with an API key is known for one.
    known = {
        name: value.text
        for name, value in variables.items()
        if value.text is not None and len(value.text.split()) != 1
        if not value.problem and not value.is_secret
    }

    def split(text: str, text_path: FieldPath) -> list[str]:
        return split_words(
            text,
            known,
            lambda name: name in {*names, *variables} or inputs.may_set(name),
            text_path,
        )

    words: list[str] = []
    if value := variables.get(ARGS_VARIABLE):
        is_in_env = ARGS_VARIABLE in names
        at = (*path, "env", names.index(ARGS_VARIABLE)) if is_in_env else (*path, "envFrom")
        text = {variable["name"]: variable.get("value") for variable in env}.get(ARGS_VARIABLE)
        if not text and value.is_secret:  # its content would stand in the pod's spec
            raise BadField(at, f"a Secret cannot give {ARGS_VARIABLE}; use a ConfigMap or a value")
        if not text and value.problem:
            problem = f"{ARGS_VARIABLE} cannot be resolved: {value.problem}; add that"
            raise UnknownSetting(at, problem)
        words = split(text or value.text or "", at)
    for index, item in enumerate(main.get("args", [])):
        # A shell would strip the quotes from JSON that is not itself quoted, which nobody means.
        words += [item] if _BARE_JSON.match(item) else split(item, (*path, "args", index))
    return main | {"args": words, "env": [item for item in env if item["name"] != ARGS_VARIABLE]}


def server_container(
    main: Object,
    spec: LlmSpec,
    features: Features,
    needs_own_engine: bool,
    path: FieldPath,
    warnings: list[str],
) -> Object:
    """Returns `main` as a predictor's `model`. Unless it has a command, its `args` are plain."""
    main = with_default_env(_without_tls(main, path, warnings), features.env)
    main["volumeMounts"] = [*features.volume_mounts, *main.get("volumeMounts", [])]
    if main.get("command"):
        if features.is_gang:
            problem = (
                "cannot span pods with worker; remove it, and Headrace's own vLLM runs the gang"
            )
            raise BadField((*path, "command"), problem)
        _warn_of_missing_flags(main, features, warnings)
        return _as_custom_container({"image": DEFAULT_IMAGE, **main}, path)
    args = _with_feature_flags(_without_llm_d_flags(main, spec, warnings), features, warnings)
    if flag_value(args, "served-model-name") is None:
        args = [*args, f"--served-model-name={spec.model.name}"]
    if main.get("image") and not needs_own_engine:
        args = [*without_flags(args, "port", "model"), f"--port={WORKLOAD_PORT}"]
        folder = flag_value(main.get("args", []), "model") or MODELS_PATH
        return _as_custom_container(
            main | {"command": ["vllm", "serve", folder], "args": args}, path
        )
    if image := main.pop("image", None):
        warnings.append(f"the image {image} is ignored: Headrace's own engine serves this")
    if not spec.storage_initializer.enabled and flag_value(args, "model") is None:
        args = [*args, f"--model={MODELS_PATH}"]
    return main | {"args": args}


def _with_feature_flags(args: list[str], features: Features, warnings: list[str]) -> list[str]:
    """Adds the flags that the spec's fields stand for. One that the manifest writes itself wins."""
    own = {_SHORT_FLAGS.get(flag.name, flag.name): flag.values for flag in split_flags(args)}
    added = []
    for name, values in features.flags.items():
        if name not in own:
            added += [f"--{name}", *values]
        elif list(own[name]) != values:
            warnings.append(f"--{name} is in the container's flags, and wins over the spec's field")
    return [*args, *added]


def _warn_of_missing_flags(main: Object, features: Features, warnings: list[str]) -> None:
    texts = [*main["command"], *main.get("args", []), *(v.get("value") or "" for v in main["env"])]
    written = " ".join(texts).replace("_", "-")
    missing = [
        shlex.join([f"--{name}", *values])
        for name, values in features.flags.items()
        if f"--{name}" not in written
    ]
    if missing:
        warnings.append(f"the container's command runs as it is; add to it {' '.join(missing)}")


def _without_llm_d_flags(main: Object, spec: LlmSpec, warnings: list[str]) -> list[str]:
    """Removes the flags by which vLLM would wait for a prefill pod or call llm-d's scheduler."""
    args: list[str] = main.get("args", [])
    if spec.prefill and "Nixl" in (flag_value(args, "kv-transfer-config") or ""):
        args = without_flags(args, "kv-transfer-config")
        warnings.append("--kv-transfer-config is dropped: no KV cache moves between replicas")
    if "-epp-service" in (flag_value(args, "kv-events-config") or ""):
        args = without_flags(args, "kv-events-config")
        warnings.append("--kv-events-config is dropped: the gateway tracks prefixes by itself")
    return args


def _without_tls(main: Object, path: FieldPath, warnings: list[str]) -> Object:
    """Removes the flags for the certificate that KServe mounts, and refuses any other TLS."""

    def cleaned(text: str, field: str) -> str:
        text, count = _KSERVE_TLS_FLAG.subn("", text)
        if count:
            warnings.append(
                f"the flags for KServe's certificate in {_KSERVE_TLS} are dropped: the gateway "
                "reaches replicas by plain HTTP, with a token and a NetworkPolicy"
            )
        if re.search(rf"--ssl[-_](cert|key)|{_KSERVE_TLS}", text):
            problem = (
                "replicas cannot serve TLS; remove those flags, end TLS at your ingress, and "
                "encrypt traffic between pods in your mesh or CNI"
            )
            raise BadField((*path, field), problem)
        return text

    def cleaned_items(field: str) -> list[str]:
        items: list[str] = main.get(field, [])
        text = cleaned("\0".join(items), field)  # joined, since a flag's value may be the next item
        return items if text == "\0".join(items) else list(filter(None, text.split("\0")))

    env = [
        item | {"value": cleaned(item["value"], "env")}
        if item["name"] == ARGS_VARIABLE and item.get("value")
        else item
        for item in main.get("env", [])
    ]
    return main | {"command": cleaned_items("command"), "args": cleaned_items("args"), "env": env}


def _as_custom_container(main: Object, path: FieldPath) -> Object:
    """Adds what KServe's preset would: the server's port, and the handlers of its probes."""
    ports = main.get("ports", [])
    served = [port for port in ports if port.get("containerPort") == WORKLOAD_PORT]
    others = [port for port in ports if port not in served]
    container: Object = main | {"ports": [*(served or [{"containerPort": WORKLOAD_PORT}]), *others]}
    for name in _PROBES:
        if (probe := main.get(name)) is None:
            continue
        http_get = probe.get("httpGet", {})
        if not isinstance(http_get, dict):
            raise BadField((*path, name, "httpGet"), "must be a mapping of fields")
        if http_get or not _PROBE_HANDLERS & probe.keys():
            http_get = {"path": "/health", "port": WORKLOAD_PORT, **http_get, "scheme": "HTTP"}
            container[name] = probe | {"httpGet": http_get}
    if "livenessProbe" in container and "startupProbe" not in container:
        container["startupProbe"] = {
            "httpGet": {"path": "/health", "port": WORKLOAD_PORT},
            "periodSeconds": 1,
            "failureThreshold": _START_TIMEOUT_S + _initial_delay_s(container["livenessProbe"]),
        }
    return container


def _initial_delay_s(probe: Object) -> int:
    delay_s = probe.get("initialDelaySeconds")
    return delay_s if isinstance(delay_s, int) else 0
