"""Observations of running servers: routes, metrics, logs and what they tell one another."""

import hashlib
import hmac
import json
import re
import time

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.compat import stubs
from tests.compat.checkout import wait_ready
from tests.compat.compare import shape
from tests.compat.probes import SMALL_REQUESTS, SYNTHETIC
from tests.testbed.waiting import free_port

_KEY = {"authorization": "Bearer sk-demo"}
_TOKEN = {"x-headrace-token": "token"}
_COMPLETION = {"model": "demo", "prompt": "a", "max_tokens": 3}
_CHAT = {"model": "demo", "messages": [{"role": "user", "content": "a"}], "max_tokens": 3}
_STREAM = {"stream": True, "stream_options": {"include_usage": True}}
_HEALTH = ["/health", "/ready", "/v2/health/live", "/v2/health/ready"]
_REPLICA = ["/", "/pulled", "/status", "/v2/models/demo/ready"]
_HEADERS = ("x-request-id", "x-headrace-refused", "x-headrace-resumable")


def replica_and_gateway(checkout):
    """Runs both as pods do, with a stub in the place of the release's autoscaler."""
    serve = ["s3://models/demo", "--engine=synthetic", "--", '--profile={"step_s": 0.001}']
    digest = {"HEADRACE_TOKEN_DIGEST": _sha256("token")}
    admin_url = f"http://127.0.0.1:{free_port()}"
    with (
        checkout.server("serve", *serve, env=digest) as replica,
        stubs.serving(_autoscaler(replica.url)) as autoscaler_url,
        checkout.server(
            "gateway",
            f"--autoscaler-url={autoscaler_url}",
            f"--admin-port={httpx.URL(admin_url).port}",
            env={"HEADRACE_TOKEN": "secret"},
        ) as gateway,
    ):
        wait_ready(replica)
        wait_ready(gateway)
        return {
            "gateway": {
                "routes": _openai_routes(gateway.http, _KEY),
                "metrics": _metrics(admin_url),
                "load for the autoscaler": _load_report(admin_url),
                "first tokens": _first_tokens(gateway, admin_url),
                "log": _request_log(gateway),
            },
            "replica": {
                "routes": _openai_routes(replica.http, _TOKEN) | _get(replica.http, _REPLICA),
                "metrics": _metrics(replica.url),
                "resumption": _resumption(replica.http),
                "log": _request_log(replica),
            },
        }


def gang_rank(checkout):
    env = {"HEADRACE_RANK": "0", "HEADRACE_HOSTS": "127.0.0.1,127.0.0.2"}
    with checkout.server(
        "serve", "s3://models/demo", "--engine=synthetic", "--gang", env=env
    ) as rank:
        wait_ready(rank, "/health")
        return _get(rank.http, ["/rank"])


def up(checkout, folder):
    """Observes the admin port and the commands that need it. Their files stay in `folder`."""
    admin_port = free_port()
    admin_url = f"http://127.0.0.1:{admin_port}"
    args = [SYNTHETIC, f"--admin-port={admin_port}", "--spares=0"]
    with (
        checkout.server("up", *args, env={"TMPDIR": str(folder)}) as running,
        httpx.Client(base_url=admin_url) as admin,
    ):
        wait_ready(running)
        running.wait_until(lambda: admin.get("/status").json()[0]["ready"], "a ready replica")
        load = ["load", running.url, "--model=demo", "--api-key=sk-demo", "--duration=0.5s"]
        load += [f"--admin-url={admin_url}", "--concurrency=2", *SMALL_REQUESTS]
        commands = {
            "load": checkout.json(*load, f"--records={folder / 'load.jsonl'}"),
            "load --sweep": checkout.json(
                *load, "--sweep", "--slo-ttft=1m", f"--profile={folder / 'profile.json'}"
            ),
            "status": checkout.json("status", f"--url={admin_url}"),
        }
        history = "/history/default/demo"
        running.wait_until(lambda: admin.get(history).json().get("decisions"), "a decision")
        paths = ["/", "/health", "/ready", "/status", "/logs", "/routes"]
        lines = map(json.loads, (folder / "load.jsonl").read_text().splitlines())
        return {
            "commands": shape(commands),
            "routes": _get(admin, paths),
            "history": _history(admin.get(history).json()),
            "route table": _route_table(running, admin),
            "metrics": _metrics(admin_url),
            "log": shape(json.loads(running.output.splitlines()[0])),
            "load records": {line["type"]: shape(line) for line in lines},
        }


def _history(history):
    """Samples and decisions have nulls now and then, so only their keys are kept."""
    series, decision = dict.fromkeys(history["series"]), dict.fromkeys(history["decisions"][0])
    return shape(history | {"series": series, "decisions": [decision]})


def _route_table(running, admin):
    token = running.processes(" gateway")[0].environ()["HEADRACE_TOKEN"]
    table = admin.get("/routes", headers={"authorization": f"Bearer {token}"}).json()
    (route,) = table["routes"]
    # A pod holds the digest of this token, and so does its revision's hash.
    derived = hmac.new(token.encode(), b"default/demo", "sha256").hexdigest()
    return {
        "shape": shape(table),
        "keys": route["keys"],
        "the token is the HMAC of the service's name": route["token"] == derived,
    }


def _autoscaler(replica_url):
    """Answers polls with one route, all of whose requests go to a canary."""
    route = {
        "namespace": "default",
        "name": "demo",
        "served_name": "demo",
        "token": "token",
        "keys": [{"digest": _sha256("sk-demo"), "priority": "high"}],
        "endpoints": [{"id": "one", "url": replica_url, "revision": "new", "capacity": 8}],
        "revisions": ["old", "new"],
        "canary_revision": "new",
        "canary_percent": 100,
    }

    def answer(method, path, query, body):
        if path != "/routes":
            return 404, b""
        if query.get("after") == "1":
            time.sleep(0.2)  # a long poll
            return 204, b""
        return 200, json.dumps({"version": "1", "routes": [route]}).encode()

    return answer


def _openai_routes(http, headers):
    found = _get(http, _HEALTH)
    for prefix in ("/v1", "/openai/v1"):
        found |= _get(http, [f"{prefix}/models", f"{prefix}/models/demo"], headers)
        relayed = dict.fromkeys(("embeddings", "responses", "rerank", "score"), _COMPLETION)
        for name, body in {
            "completions": _COMPLETION,
            "chat/completions": _CHAT,
            **relayed,
        }.items():
            response = http.post(f"{prefix}/{name}", json=body, headers=headers)
            found[f"POST {prefix}/{name}"] = _answer(response)
    cases = {
        "streamed": (_CHAT | _STREAM, headers),
        "without credentials": (_CHAT, {}),
        "for an unknown model": (_CHAT | {"model": "other"}, headers),
    }
    for case, (body, sent) in cases.items():
        response = http.post("/v1/chat/completions", json=body, headers=sent)
        found[f"POST /v1/chat/completions, {case}"] = _answer(response)
    return found


def _resumption(http):
    """Asks a replica, as a gateway does, for an answer's first token and then for the rest."""

    def ask(stage, **fields):
        headers = _TOKEN | {"x-headrace-resumable": stage}
        body = _COMPLETION | {"stream": True, "temperature": 0, **fields}
        response = http.post("/v1/completions", json=body, headers=headers)
        choices = [event["choices"][0] for event in _events(response)]
        return response.headers["x-headrace-resumable"], {
            "text": "".join(choice["text"] for choice in choices),
            "token_ids": [token for choice in choices for token in choice["token_ids"]],
        }

    begun_after, start = ask("begin", max_tokens=1)
    continued_after, rest = ask("continue", headrace_delivered=start | {"prompt_token_ids": []})
    return {
        "begin": {"after": begun_after, **start},
        "continue": {"after": continued_after, **rest},
    }


def _first_tokens(gateway, admin_url):
    def after_a_stream():  # it lists only the last few seconds
        gateway.http.post("/v1/completions", json=_COMPLETION | _STREAM, headers=_KEY)
        return httpx.get(f"{admin_url}/first-tokens").raise_for_status().json()

    return shape(gateway.wait_until(after_a_stream, "a time to first token"))


def _get(http, paths, headers=None):
    return {f"GET {path}": _answer(http.get(path, headers=headers)) for path in paths}


def _answer(response):
    media = response.headers.get("content-type", "").partition(";")[0]
    answer = {"status": response.status_code, "media": media}
    if headers := [name for name in _HEADERS if name in response.headers]:
        answer["headers"] = headers
    if media == "application/json":
        answer["body"] = shape(response.json())
    elif media == "text/event-stream":
        events = _events(response)
        answer |= {"first event": shape(events[0]), "last event": shape(events[-1])}
    return answer


def _events(response):
    *events, done = re.findall("^data: (.*)", response.text, re.M)
    assert done == "[DONE]", response.text
    return [json.loads(event) for event in events]


def _metrics(url):
    """Each sample's type and label names, and the values of the labels that enumerate."""
    found = {}
    for family in text_string_to_metric_families(httpx.get(f"{url}/metrics").text):
        for sample in family.samples:
            if not sample.name.endswith("_created"):  # the client library's own
                facts = {"type": family.type, "labels": sorted(sample.labels)}
                facts = found.setdefault(sample.name, facts)
                for label in {"state", "phase", "kind"} & sample.labels.keys():
                    facts.setdefault(label, []).append(sample.labels[label])
    return found


def _load_report(url):
    """The release's autoscaler reads this text by position, so a family's lines are exact."""
    text = httpx.get(f"{url}/metrics", params={"only": "load"}).text
    text = re.sub(r'boot_id="\w+"', 'boot_id="ID"', re.sub(r"(?m)^# HELP .*\n", "", text))
    families = re.sub(r"(?m) [-+.\de]+$", " N", text).split("# TYPE ")[1:]
    return {family.split()[0]: family.partition("\n")[2].strip() for family in families}


def _request_log(server):
    def answered():
        lines = map(json.loads, server.output.split("\n")[:-1])
        return next((line for line in lines if line.get("status") == 200), None)

    return shape(server.wait_until(answered, "a request's line in the log"))


def _sha256(text):
    return hashlib.sha256(text.encode()).hexdigest()
