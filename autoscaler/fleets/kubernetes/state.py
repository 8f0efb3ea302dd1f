"""What a service's objects and replicas say, in the control loop's terms."""

from autoscaler.api_keys import Access
from autoscaler.fleets.interface import ServiceState
from autoscaler.fleets.kubernetes import gangs
from autoscaler.fleets.kubernetes.cache import ServiceSnapshot
from autoscaler.fleets.kubernetes.replicas import (
    pod_replica,
    replica_id,
)
from autoscaler.fleets.kubernetes.revisions import read_split, rollout_problem, warnings_of
from autoscaler.fleets.kubernetes.status import blocking_problem
from autoscaler.probe import Probe
from autoscaler.replica_plan import ReplicaInfo
from headrace_core.kube.objects import Object
from manifests.names import GANG_LABEL
from manifests.render.settings import Settings
from manifests.spec import ServiceSpec


def read_state(
    entry: ServiceSnapshot,
    service: ServiceSpec,
    probes: dict[str, Probe],
    access: Access,
    settings: Settings,
    now_s: float,
) -> ServiceState:
    """As a standby sees it. `probes` go by their pods' uids."""
    replicas, crashed = [], False
    sets = {gang["metadata"]["name"]: gang for gang in entry.gangs}
    ranks: dict[str, list[tuple[Object, ReplicaInfo]]] = {name: [] for name in sets}
    for pod in entry.pods:
        probe = probes.get(pod["metadata"]["uid"])
        reported = probe.latest() if probe else None
        replica = pod_replica(pod, reported, now_s)
        if GANG_LABEL in pod["metadata"]["labels"]:
            ranks.setdefault(replica_id(pod), []).append((pod, replica))
        else:
            replicas.append(replica)
        # Its last word was that it served, so a restart will mend it.
        crashed |= bool(reported and reported.phase == "ready" and not replica.draining)
    replicas += [gangs.as_replica(name, sets.get(name), own, now_s) for name, own in ranks.items()]
    traffic_split = read_split(entry, entry.latest, replicas, now_s)
    problem = blocking_problem(entry.manifest) or rollout_problem(entry, traffic_split)
    counts = [entry.count(holder) for holder in entry.revisions]
    namespaces = settings.bare_name_namespaces
    # A bad edit leaves a revision before it, which can still wake.
    can_wake = crashed or any(
        holder and not entry.problem_of(holder)
        for holder in (entry.latest, entry.holder(traffic_split.history.rolled_out))
    )
    return ServiceState(
        service=service,
        replicas=tuple(sorted(replicas, key=lambda replica: replica.id)),
        size=sum(counts) if traffic_split.canary else max(counts, default=0),
        problem=problem.message if problem else "",
        unavailable=bool(problem and not can_wake and not any(r.starting for r in replicas)),
        bare_name_allowed=not namespaces or service.namespace in namespaces,
        is_leader=False,
        notes=warnings_of(service, entry.latest),
        traffic_split=traffic_split,
        access=access,
    )
