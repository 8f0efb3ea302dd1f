"""Manifests and requests for tests of `headrace up` on the synthetic engine."""

from tests.testbed.product import QUICK, manifest

SHORT_REQUEST = {"model": "demo", "prompt": "hello", "max_tokens": 3}


def synthetic_service(name="demo", model=None, **predictor):
    """Returns the manifest of a service on the synthetic engine, with fast decode steps."""
    metadata = {"annotations": {"headrace.dev/engine": "synthetic"}}
    return manifest(name, model={"args": [QUICK], **(model or {})}, metadata=metadata, **predictor)


def complete(system, **fields):
    """Sends a short completion request through the gateway."""
    return system.http.post("/v1/completions", json=SHORT_REQUEST | fields)


def replica_ids(status):
    return {replica["id"] for replica in status["replicas"]}


def kill_autoscaler(system):
    """Kills the autoscaler, and waits until `up` starts the next."""
    (autoscaler,) = system.processes(" autoscaler ")
    autoscaler.kill()
    system.wait_until(lambda: "starting it again" in system.output, "the autoscaler's restart")
