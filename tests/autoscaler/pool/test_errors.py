"""Tests that a service which makes the pool raise keeps its GPUs, and holds up no other."""

import pytest

from tests.autoscaler.pool.world import Service, World


class FaultyWorld(World):
    """Gives the services in `faults` a shape that cannot be read, or cannot be allocated."""

    def __init__(self, *services, **options):
        self.faults, self.blamed = {}, set()
        super().__init__(*services, on_error=lambda key, _: self.blamed.add(key), **options)

    def shape(self, state, revision="", *, lacks=False):
        fault = self.faults.get(state.service.key)
        if fault == "need":
            raise KeyError("nodes")
        shape = super().shape(state)
        return shape._replace(gpus=None) if fault == "allocator" else shape


@pytest.mark.parametrize("fault", ["need", "allocator"])
@pytest.mark.parametrize("bad", ["n/a", "n/b", "n/c"])
def test_the_others_share_what_a_failing_service_does_not_hold(fault, bad):
    world = FaultyWorld(8, *(Service(key, needed=2) for key in ("n/a", "n/b", "n/c"))).run(5)
    world.faults[bad] = fault
    for service in world.services.values():
        service.needed = 8
    counts = world.run(20).counts()
    assert (counts.pop(bad), list(counts.values()), world.blamed) == (2, [3, 3], {bad})

    world.faults.clear()
    for key in counts:
        world.services[key].needed = world.services[key].kept = 1
    assert world.run(120).counts()[bad] == 6
    assert not world.pool.is_excluded(bad)


def test_a_failing_service_s_replicas_still_count_against_its_quota():
    services = [Service(key, shape={"quotas": ("q",)}) for key in ("n/bad", "n/good")]
    world = FaultyWorld(8, *services, quotas={"q": 4}).run(5)
    world.faults["n/bad"], services[1].needed = "need", 8
    assert world.run(20).counts() == {"n/bad": 1, "n/good": 3}


def test_many_services_that_the_allocator_fails_on_are_all_found():
    world = FaultyWorld(40, *(Service(f"n/s{number}") for number in range(20))).run(5)
    world.faults = {f"n/s{number}": "allocator" for number in range(0, 20, 2)}
    for service in world.services.values():
        service.needed = 2
    assert list(world.run(10).counts().values()) == [1, 2] * 10
    assert world.blamed == world.faults.keys()


def test_without_a_handler_an_error_is_raised():
    world = World(8, Service("n/a", gpus=None))
    with pytest.raises(TypeError):
        world.step()
