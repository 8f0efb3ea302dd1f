"""Small fleets for the tests of a pool's report and plan."""

from loadtest.simulator.simulation import SimulationSetup
from loadtest.workload import Lengths, from_steps, parse_steps
from manifests.spec import LatencyObjective, Scaling, ServiceSpec
from serve.engines.profile import LatencyProfile


def gpu_setup(name, gpus=1, min_replicas=0, max_replicas=2, ttft_s=None, **service):
    """Returns a service whose replicas start in 5 s, and which keeps an idle one for 10 min."""
    objective = LatencyObjective(ttft_s) if ttft_s else None
    scaling = Scaling(min_replicas, max_replicas, scale_to_zero_delay_s=600, objective=objective)
    container = {"resources": {"limits": {"nvidia.com/gpu": gpus}}}
    spec = ServiceSpec(name, "default", name, "", scaling, container=container, **service)
    return SimulationSetup(spec, LatencyProfile(), start_s=5)


def steps_for(**steps):
    """Returns a function that draws each named service's steps for a seed."""
    return lambda seed: {
        f"default/{name}": from_steps(parse_steps(text), Lengths(20, 20), seed)
        for name, text in steps.items()
    }
