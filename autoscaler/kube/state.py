"""What a service's objects and replicas say, in the control loop's terms."""

from autoscaler.fleet import ServiceState
from autoscaler.keys import Access
from autoscaler.kube import pods
from autoscaler.kube.revisions import read_lineup, rollout_problem
from autoscaler.kube.status import blocking_problem
from autoscaler.kube.view import Entry
from autoscaler.probe import Probe
from manifests.kube.settings import Settings
from manifests.service import Service


def read_state(
    entry: Entry,
    service: Service,
    probes: dict[str, Probe],
    access: Access,
    settings: Settings,
    now_s: float,
) -> ServiceState:
    """As a standby sees it. `probes` go by their pods' uids."""
    replicas, crashed = [], False
    for pod in entry.pods:
        probe = probes.get(pod["metadata"]["uid"])
        reported = probe.latest() if probe else None
        replicas.append(replica := pods.as_replica(pod, reported, now_s))
        # Its last word was that it served, so a restart will mend it.
        crashed |= bool(reported and reported.phase == "ready" and not replica.draining)
    lineup = read_lineup(entry, entry.latest, replicas, now_s)
    problem = blocking_problem(entry.manifest) or rollout_problem(entry, lineup)
    counts = [d["spec"]["replicas"] for d in entry.deployments]
    namespaces = settings.bare_name_namespaces
    # A bad edit leaves a revision before it, which can still wake.
    can_wake = crashed or any(
        d and not entry.problem_of(d)
        for d in (entry.latest, entry.deployment(lineup.history.rolled_out))
    )
    return ServiceState(
        service=service,
        replicas=tuple(sorted(replicas, key=lambda replica: replica.id)),
        size=sum(counts) if lineup.canary else max(counts, default=0),
        problem=problem.message if problem else "",
        hopeless=bool(problem and not can_wake and not any(r.starting for r in replicas)),
        bare_name_allowed=not namespaces or service.namespace in namespaces,
        steered=False,
        notes=service.warnings,
        lineup=lineup,
        access=access,
    )
