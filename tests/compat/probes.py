"""Observations of commands and stored things. The recorder and the tests make the same ones."""

import json
import re
from contextlib import contextmanager

import yaml

from tests.compat import stubs
from tests.compat.checkout import MANIFESTS, wait_ready
from tests.compat.compare import ANY, shape, unpinned

SYNTHETIC = MANIFESTS / "synthetic.yaml"
JOBS = sorted(path.stem for path in (MANIFESTS / "jobs").iterdir())
SMALL_REQUESTS = ["--prompt-tokens=8", "--output-tokens=8"]
EVERY_SETTING = [
    *("--registry=registry.example", "--tag=1", "--external-url=https://llm.example"),
    *("--toleration=gpu=true:NoSchedule", "--node-selector=pool=gpu", "--service-account=models"),
    *("--env=A=b", "--pull-secret=registry", "--node-cache=/var/cache/models", "--bare-names=team"),
    *("--cluster-domain=cluster.example", "--job-controller"),
]
WEIGHTS = {"config.json": b'{"model_type": "llama"}', "model.safetensors": b"made-up weights"}


def command_json(checkout):
    """What the commands that need no server print with --json."""
    load = [SYNTHETIC, "--steps=5s@2", "--cold-start=1s", *SMALL_REQUESTS]
    checked = {
        "check": checkout.json("check", MANIFESTS / "services.yaml"),
        "check, of jobs": checkout.json("check", MANIFESTS / "jobs"),
    }
    return unpinned(checked, "warnings") | {
        "simulate": shape(checkout.json("simulate", *load)),
        "simulate, of several": shape(checkout.json("simulate", *load, "--policy=all")),
        "plan": shape(checkout.json("plan", *load, "--most-replicas=2")),
    }


def alerts(checkout):
    rules = yaml.safe_load((checkout.root / "manifests/monitoring/alerts.yaml").read_text())
    return [rule["alert"] for group in rules["spec"]["groups"] for rule in group["rules"]]


def services(checkout):
    text = checkout.run("render", MANIFESTS / "services.yaml")
    # The default images follow the version, which is no part of a revision.
    text = re.sub(r"(image: headrace(-cpu|-vllm)?):\S+", r"\1:VERSION", text)
    return by_name(yaml.load_all(text, yaml.CSafeLoader))


def job(checkout, name):
    objects = by_name(checkout.objects("job", "render", MANIFESTS / "jobs" / f"{name}.yaml"))
    for item in objects.values():
        data = item.get("data", {})
        if "stringData" in item:  # each job gets new keys
            item["stringData"] = dict.fromkeys(item["stringData"], ANY)
        if "record.json" in data:
            data["record.json"] = _job_record(item)
        # A job carries its own copy of our scripts, so only their names matter.
        data |= {file: ANY for file in data if file.endswith(".py")}
    return objects


def by_name(objects):
    return {
        f"{item['kind']} {item['metadata'].get('namespace', '')}/{item['metadata']['name']}": item
        for item in objects
    }


def installation(objects):
    """The parts of an installation that an upgrade cannot change, or that others refer to."""
    pinned = {}
    for name, item in by_name(objects).items():
        spec, pinned[name] = item.get("spec", {}), {}
        if item["kind"] in ("Deployment", "Service"):
            pinned[name] = {field: spec[field] for field in ("selector", "ports") if field in spec}
        elif item["kind"] == "ConfigMap":
            pinned[name] = {file: yaml.safe_load(text) for file, text in item["data"].items()}
        elif item["kind"] == "CustomResourceDefinition":
            schemas = {v["name"]: _fields(v["schema"]["openAPIV3Schema"]) for v in spec["versions"]}
            pinned[name] = {"names": spec["names"], "scope": spec["scope"], "versions": schemas}
    return pinned


def _fields(schema):
    """The API server drops what a CRD's schema does not name or leave open."""
    fields = {name: _fields(field) for name, field in schema.get("properties", {}).items()}
    if schema.get("x-kubernetes-preserve-unknown-fields"):
        fields["*"] = {}
    return fields


def upgraded_installation(checkout, stored, folder):
    """What `install` without options would make of a cluster that has the `stored` objects."""
    with stubs.ApiServer(stored).reachable(folder) as env:
        return installation(checkout.objects("install", "--dry-run", env=env))


def job_records(checkout, stored, folder):
    """How stored job records are shown, and what suspending a job writes back into one."""
    cluster = stubs.ApiServer(stored)
    with cluster.reachable(folder) as env:
        statuses = checkout.json("job", "status", env=env)
        checkout.run("job", "suspend", "restarting", env=env)
    written = cluster.objects["/api/v1/namespaces/default/configmaps/restarting-record"]
    return {"job status": statuses, "after job suspend": _job_record(written)}


def _job_record(config_map):
    return unpinned(json.loads(config_map["data"]["record.json"]), "message")


def report(checkout, records):
    summaries = checkout.run("report", *records, "--slo-ttft=1s", "--json")
    return json.loads(summaries, parse_float=lambda text: round(float(text), 6))


def lone_request_s(checkout, profile):
    """How long the simulator says that one request takes under a latency profile."""
    summary = checkout.json("simulate", SYNTHETIC, "--steps=burst@1", f"--profile={profile}")
    return summary["e2e_s"]["p50"]


@contextmanager
def sidecar(checkout, folder, store_url=""):
    """Runs a replica as beside a custom container, which needs weights but loads none.

    The cache knows a source by its endpoint. So the endpoint is always the same closed port, and
    a store on any other port is reached as its proxy.
    """
    env = {
        "XDG_CACHE_HOME": str(folder / "cache"),
        "AWS_ENDPOINT_URL": "http://127.0.0.1:1",
        "AWS_ACCESS_KEY_ID": "id",
        "AWS_SECRET_ACCESS_KEY": "secret",
        "http_proxy": store_url,
        "no_proxy": "",
    }
    with stubs.serving(lambda *request: (200, b'{"data": [{"id": "demo"}]}')) as upstream:
        args = ["s3://models/demo", f"--upstream={upstream}", f"--link-dir={folder / 'models'}"]
        with checkout.server("serve", *args, env=env) as replica:
            wait_ready(replica)
            yield replica


def bucket():
    return stubs.Bucket({f"demo/{name}": content for name, content in WEIGHTS.items()})
