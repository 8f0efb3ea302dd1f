from datetime import UTC, datetime

from autoscaler.fleets.kubernetes.gangs import GangState, Suspension, plan_placement

WAIT_S = 300


def at(time_s):
    return datetime.fromtimestamp(time_s, UTC).isoformat()


def bound(time_s=0, **metadata):
    scheduled = {"type": "PodScheduled", "status": "True", "lastTransitionTime": at(time_s)}
    metadata["creationTimestamp"] = at(0)
    return {"metadata": metadata, "spec": {"nodeName": "a"}, "status": {"conditions": [scheduled]}}


def pending():
    scheduled = {
        "type": "PodScheduled",
        "status": "False",
        "message": "Insufficient nvidia.com/gpu",
    }
    return {
        "metadata": {"creationTimestamp": at(0)},
        "spec": {},
        "status": {"conditions": [scheduled]},
    }


def plan(*gangs, now_s=0, freed=False):
    return plan_placement(
        [GangState(str(n), 2, *gang) for n, gang in enumerate(gangs)], now_s, WAIT_S, freed
    )


def test_gangs_are_placed_one_at_a_time():
    queued = (Suspension(),)
    assert plan(queued, queued) == {"0": None, "1": Suspension()}
    assert plan((None, [bound(), pending()]), queued) == {"0": None, "1": Suspension()}
    assert plan((None, [bound(), bound()]), queued, queued) == {
        "0": None,
        "1": None,
        "2": Suspension(),
    }


def test_a_part_of_a_gang_gives_its_gpus_back_rests_and_is_made_afresh():
    partial = (None, [bound(100), pending()])
    assert plan(partial, now_s=399) == {"0": None}
    rest, sibling = plan(partial, (Suspension(),), now_s=400).values()
    assert (rest.problem.reason, rest.until_s, sibling) == ("NoFreeGPUs", 700, Suspension())
    assert (
        Suspension.of({"metadata": {"annotations": {"headrace.dev/rest": rest.to_text()}}}) == rest
    )
    assert plan((rest,), now_s=699) == {"0": rest}
    assert plan((rest,), now_s=700) == plan((rest,), now_s=401, freed=True) == {}


def test_one_that_holds_nothing_waits_on():
    assert plan((None, [pending(), pending()]), now_s=10**6) == {"0": None}


def test_one_with_a_pod_on_a_dead_node_is_made_afresh():
    stuck = (None, [bound(), bound(deletionTimestamp=at(330))])
    assert (plan(stuck, now_s=400), plan(stuck, now_s=630)) == ({"0": None}, {})
