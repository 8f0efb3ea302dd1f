"""Words what the allocator has decided, for the status, events and logs."""

from collections import Counter
from collections.abc import Sequence

from autoscaler.pool.model import Cause, Grant, Need, Preemption

_NAMED_HOLDERS = 3
_GAVE_WAY_BECAUSE = {
    Cause.KEPT: "it was only kept, and not needed",
    Cause.PRIORITY: "that has a higher priority",
    Cause.NAMESPACE: "that namespace holds fewer GPUs",
    Cause.SHARE: "that has a smaller share of what it needs",
    Cause.TURN: "the GPUs are too few for both, and its turn is over",
}


def explain_preemption(preemption: Preemption) -> str:
    because = _GAVE_WAY_BECAUSE[preemption.cause]
    return f"{preemption.replica} gave way to {preemption.preemptor}, since {because}"


def explain_wait(need: Need, grant: Grant, held: Counter[str]) -> tuple[str, tuple[str, ...]]:
    """Returns why replicas wait, and for which services. `held` is from `gpus_by_service`."""
    waits = "1 replica waits" if grant.waiting == 1 else f"{grant.waiting} replicas wait"
    victims = tuple(dict.fromkeys(key for each in grant.nominations for key in each.victims))
    if victims:
        return f"{waits} for GPUs, which {', '.join(victims)} will give up by draining", victims
    if grant.over_quota:
        return f"{waits} for GPUs, since the namespace's ResourceQuota allows no more", ()
    if grant.nominations:
        return f"{waits} for GPUs that are about to be free", ()
    others = [(key, n) for key, n in held.most_common(_NAMED_HOLDERS + 2) if key != need.service]
    if not others:
        return f"{waits} for GPUs, and no node that it may run on has enough free", ()
    named = others[:_NAMED_HOLDERS]
    holders = ", ".join(f"{key} ({gpus})" for key, gpus in named)
    if len(others) > len(named):
        holders += " and others"
    reason = f"{waits} for GPUs, which are held by {holders}; none has to give way now"
    if grant.would_evict:
        reason += (
            ". No pod is left Pending for a cluster autoscaler, since Kubernetes would evict a "
            "replica of a lower priority for it, even one within its minReplicas"
        )
    return reason, tuple(key for key, _ in named)


def gpus_by_service(needs: Sequence[Need], nodes: frozenset[str]) -> Counter[str]:
    """Returns the GPUs that each service holds on some nodes."""
    held: Counter[str] = Counter()
    for need in needs:
        for holder in need.holders:
            for node, gpus in holder.gpus:
                if node in nodes:
                    held[need.service] += gpus
    return held
