"""Builds LLMInferenceServices and their configs, and lists the addresses that callers use."""

API_VERSION = "serving.kserve.io/v1alpha2"
MODEL = "acme/chat"


def llm_service(name="demo", annotations=None, configs=(), **spec):
    fields = {"model": {"uri": "s3://weights/chat", "name": MODEL}} | spec
    if configs:
        fields["baseRefs"] = [{"name": config} for config in configs]
    metadata = {"name": name, "annotations": annotations or {}}
    return {
        "apiVersion": API_VERSION,
        "kind": "LLMInferenceService",
        "metadata": metadata,
        "spec": fields,
    }


def llm_config(name="base", **spec):
    return {
        "apiVersion": API_VERSION,
        "kind": "LLMInferenceServiceConfig",
        "metadata": {"name": name},
        "spec": spec,
    }


def pod(flags=None, **main):
    """Makes a `template` whose container `main` has these fields, and VLLM_ADDITIONAL_ARGS."""
    if flags is not None:
        main["env"] = [*main.get("env", []), {"name": "VLLM_ADDITIONAL_ARGS", "value": flags}]
    return {"containers": [{"name": "main", **main}]}


def addresses(namespace, name="demo", model=MODEL):
    """Returns the path prefix and the headers of each way to call a service at the gateway."""
    published = f"publishers/{namespace}/models/{model}"
    return [
        (f"/{namespace}/{name}", {}),
        (f"/{published}", {}),
        ("", {"X-Gateway-Model-Name": published}),
        ("", {"Host": f"{name}-kserve-workload-svc.{namespace}:8000"}),
    ]
