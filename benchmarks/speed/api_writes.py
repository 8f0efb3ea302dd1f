"""Counts the autoscaler's own writes, as the API server sees them.

Its metrics name no user, but they do count the requests of each FlowSchema, which can select one.
"""

import json
import re
from pathlib import Path

import yaml

from headrace_core.kube.client import Resource
from headrace_core.kube.objects import Object
from manifests.names import AUTOSCALER
from tests.testbed.kube import SYSTEM, Cluster

FLOW_SCHEMAS = Resource("flowcontrol.apiserver.k8s.io/v1", "flowschemas")
_WRITES = re.compile(
    r'^apiserver_flowcontrol_dispatched_requests_total{flow_schema="autoscaler-writes".* (\S+)$',
    re.M,
)


def flow_schemas() -> list[Object]:
    """Returns the FlowSchemas. Only the first match counts, which keeps Lease renewals out."""
    return [_schema("autoscaler-lease", 500, "leases"), _schema("autoscaler-writes", 501, "*")]


def _schema(name: str, precedence: int, resource: str) -> Object:
    account = {"name": AUTOSCALER, "namespace": SYSTEM}
    requests = {
        "verbs": ["create", "update", "patch", "delete", "deletecollection"],
        "apiGroups": ["*"],
        "resources": [resource],
        "namespaces": ["*"],
        "clusterScope": True,
    }
    subjects = [{"kind": "ServiceAccount", "serviceAccount": account}]
    spec = {
        "priorityLevelConfiguration": {"name": "workload-low"},  # any service account's
        "matchingPrecedence": precedence,
        "rules": [{"subjects": subjects, "resourceRules": [requests]}],
    }
    kind = {"apiVersion": FLOW_SCHEMAS.api_version, "kind": "FlowSchema"}
    return kind | {"metadata": {"name": name}, "spec": spec}


def autoscaler_kubeconfig(cluster: Cluster) -> Path:
    """Writes a kubeconfig for the autoscaler's own service account, and returns its path."""
    admin = Path(cluster.env["KUBECONFIG"])
    config = yaml.safe_load(admin.read_text())
    token = cluster.kubectl("create", "token", AUTOSCALER, "-n", SYSTEM, "--duration=24h").stdout
    config["users"][0]["user"] = {"token": token.strip()}
    path = admin.with_name("autoscaler.conf")
    path.write_text(json.dumps(config))
    return path


def autoscaler_writes(cluster: Cluster) -> float:
    counts = _WRITES.findall(cluster.kubectl("get", "--raw", "/metrics").stdout)
    assert counts, "the API server's metrics show none of the writes that made the services"
    return sum(map(float, counts))
