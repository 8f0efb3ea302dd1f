"""What the gateway, the replicas and the autoscaler tell each other. No I/O.

Readers ignore fields that they do not know, so two releases can run side by side.
"""

import hashlib
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from pydantic import BaseModel, ConfigDict

TOKEN_VARIABLE = "HEADRACE_TOKEN"
DIGEST_VARIABLE = "HEADRACE_TOKEN_DIGEST"
SOCKETS_VARIABLE = "HEADRACE_SOCKET_FDS"  # listening sockets that a parent process opened
TOKEN_HEADER = "x-headrace-token"
REFUSED_HEADER = "x-headrace-refused"  # the replica did nothing, so another may have the request
# With "begin", a gateway asks for a stream with token ids, which another replica could continue.
# With "continue", the body also has a `DeliveredOutput`. The answer has `resumable_after` if it is one.
RESUMABLE_HEADER = "x-headrace-resumable"
DELIVERED_FIELD = "headrace_delivered"

Priority = Literal["low", "normal", "high"]
Phase = Literal["pending", "pulling", "loading", "ready", "draining", "failed"]


def token_digest(token: str) -> str:
    """All that a replica knows of its token, and a gateway of an API key."""
    return hashlib.sha256(token.encode()).hexdigest()


def resumable_after(tokens: int) -> tuple[bytes, bytes]:
    """The header of a stream that builds on this many of the tokens delivered before."""
    return RESUMABLE_HEADER.encode(), b"%d" % tokens


class ProtocolModel(BaseModel):
    model_config = ConfigDict(frozen=True)


class ReplicaStatus(ProtocolModel):
    phase: Phase = "pending"
    engine: str = ""
    served_name: str = ""
    adapters: tuple[str, ...] = ()
    pulled_bytes: int = 0
    total_bytes: int = 0
    weights_digest: str = ""
    chat: bool = True  # false for a base model, which has no chat template
    capacity: int = 1
    running: int = 0
    stalled: bool = False
    cause: str = ""
    notes: tuple[str, ...] = ()


class DeliveredOutput(ProtocolModel):
    """What a client has of an answer whose replica died."""

    text: str
    token_ids: list[int]
    prompt_token_ids: list[int]  # empty if the engine did not say


class Endpoint(ProtocolModel):
    id: str
    url: str
    revision: str
    capacity: int
    weights_digest: str = ""


class ApiKey(ProtocolModel):
    digest: str
    priority: Priority = "normal"  # the highest that its requests may have


class Route(ProtocolModel):
    namespace: str
    name: str
    served_name: str
    host: str = ""  # the first label of its name in a cluster
    owns_bare_name: bool = True
    token: str = ""
    timeout_s: float = 300
    target: float = 16
    hard_limit: int | None = None
    endpoints: tuple[Endpoint, ...] = ()
    starting: int = 0
    failure: str = ""  # why no replica will come soon; requests are failed with it
    revisions: tuple[str, ...] = ()  # those whose replicas are replaced when they die
    keys: tuple[ApiKey, ...] | None = None  # None lets everyone in, and an empty tuple nobody
    canary_revision: str = ""  # its replicas take `canary_percent` of the requests, and no others
    canary_percent: int = 0
    by_prefix: bool = True  # false sends each request to the least loaded replica
    cache_per_key: bool = False
    adapters: tuple[str, ...] = ()  # those that every endpoint has
    claims_adapter_names: bool = True  # bare ones; the first route that does so has them

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"

    def full_names(self) -> dict[str, str]:
        """The names that no other service can claim, each with the one that replicas know."""
        return {self.key: self.served_name} | {f"{self.key}/{name}": name for name in self.adapters}


class RouteTable(ProtocolModel):
    version: str
    routes: tuple[Route, ...]


class LoadCounters(NamedTuple):
    """One service's counters since its gateway started, then two gauges."""

    arrivals: float = 0
    refusals: float = 0
    completions: float = 0
    service_seconds: float = 0  # how long the completed requests ran
    running_seconds: float = 0
    waiting_seconds: float = 0
    running: float = 0
    waiting: float = 0


LOAD_COUNTERS = 6
_MEANINGS = (
    "Requests that came to the queue.",
    "Requests that found it full.",
    "Requests that were answered.",
    "The run time of those.",
    "Request-seconds on replicas.",
    "Request-seconds in the queue.",
    "Requests on replicas now.",
    "Requests in the queue now.",
)
_SUFFIXES = [n + "_total" * (index < LOAD_COUNTERS) for index, n in enumerate(LoadCounters._fields)]
_METRICS = [f"headrace_gateway_{suffix}" for suffix in _SUFFIXES]
_CANARY_METRICS = [f"headrace_gateway_canary_{suffix}" for suffix in _SUFFIXES]
_UPTIME = re.compile(r'^headrace_gateway_uptime_seconds\{boot_id="(\w+)"\} (\S+)$', re.M)
_LABELS = re.compile(r'\{namespace="([^"]*)",service="([^"]*)"\}')


KnownLoads = dict[tuple[str, ...], tuple[str, LoadCounters]]  # a service's lines, and what they say


class LoadReport(NamedTuple):
    """Sent as Prometheus text. The general parser is too slow to run on it every second."""

    boot_id: str
    uptime_s: float
    services: dict[str, LoadCounters]
    canaries: dict[
        str, LoadCounters
    ] = {}  # the part of a service's load that was meant for a canary

    def to_text(self) -> str:
        lines = [
            "# HELP headrace_gateway_uptime_seconds Since this gateway started.",
            "# TYPE headrace_gateway_uptime_seconds gauge",
            f'headrace_gateway_uptime_seconds{{boot_id="{self.boot_id}"}} {self.uptime_s}',
            *_samples(_METRICS, self.services),
            *(_samples(_CANARY_METRICS, self.canaries) if self.canaries else ()),
        ]
        return "\n".join(lines) + "\n"

    @classmethod
    def from_text(cls, text: str, known: KnownLoads | None = None) -> "LoadReport":
        """`known` is kept from one report of a gateway to the next, so only changes are parsed."""
        if not (uptime := _UPTIME.search(text)):
            raise ValueError("not a gateway's load report")
        families = {part[: part.find(" ")]: part for part in text.split("# TYPE ")}
        services = _loads(_METRICS, families, {} if known is None else known)
        canaries = _loads(_CANARY_METRICS, families, {})
        return cls(uptime[1], float(uptime[2]), services, canaries)


def _loads(
    metrics: list[str], families: dict[str, str], known: KnownLoads
) -> dict[str, LoadCounters]:
    """Every family lists the same services in the same order, so only one's labels are read."""
    first = _sample_lines(families.get(metrics[0], ""))
    columns = [
        _sample_lines(families[metric]) if metric in families else ["0"] * len(first)
        for metric in metrics[1:]
    ]
    rows = {row: known.get(row) or _load(row) for row in zip(first, *columns, strict=True)}
    known.clear()
    known.update(rows)
    return dict(rows.values())


def _sample_lines(family: str) -> list[str]:
    """What follows its TYPE line, up to the next comment."""
    return family.partition("\n#")[0].splitlines()[1:]


def _load(lines: tuple[str, ...]) -> tuple[str, LoadCounters]:
    if not (labels := _LABELS.search(lines[0])):
        raise ValueError(f"not a service's load: {lines[0]}")
    return "/".join(labels.groups()), LoadCounters._make(
        [float(s.rpartition(" ")[2]) for s in lines]
    )


def _samples(metrics: list[str], loads: dict[str, LoadCounters]) -> Iterator[str]:
    # Kubernetes names hold nothing that a label would have to escape.
    labels = ['namespace="{}",service="{}"'.format(*key.split("/")) for key in loads]
    for index, metric in enumerate(metrics):
        yield f"# HELP {metric} {_MEANINGS[index]}"
        yield f"# TYPE {metric} {'counter' if index < LOAD_COUNTERS else 'gauge'}"
        for label, load in zip(labels, loads.values(), strict=True):
            yield f"{metric}{{{label}}} {load[index]}"
