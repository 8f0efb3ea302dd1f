"""The Python client, on this machine."""

import os

import pytest

from headrace import BadInput, JobClient
from tests.testbed.jobs import loopback_only

JAX = "jax-distributed"  # which starts the function directly, and so is quick


def total(scale: "float", label="none"):
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    value = torch.tensor((dist.get_rank() + 1) * scale)
    dist.all_reduce(value)
    print(label, value.item())
    dist.destroy_process_group()


@pytest.mark.heavy
def test_a_function_runs_on_every_node_with_its_arguments():
    client = JobClient(local=True)
    with loopback_only():
        name = client.submit(total, args=[10], kwargs={"label": "$(HOME) $$ 'é'"}, nodes=2)
        status = client.wait(name)
    assert (status.phase, status.exit_code, status.ranks) == ("Succeeded", 0, 2), client.logs(name)
    assert {f"[node-{n}] $(HOME) $$ 'é' 30" for n in range(2)} <= set(client.logs(name))


def test_a_failure_shows_the_function_s_own_line():
    def divide(by):
        text = """a
  b"""
        print(repr(text), 1 / by)

    client = JobClient(local=True)
    status = client.wait(client.submit(divide, args=[0], runtime=JAX))
    assert (status.phase, status.exit_code) == ("Failed", 1)
    assert "1 / by" in "".join(status.last_lines)
    name = client.wait(client.submit(divide, args=[2], runtime=JAX)).name
    assert client.logs(name) == ["[node-0] 'a\\n  b' 0.5"]


def test_a_wait_can_time_out_and_a_job_can_be_deleted():
    def idle():
        import signal

        signal.pause()

    client = JobClient(local=True)
    with pytest.warns(UserWarning, match="asks for 2 GPU"):
        name = client.submit(idle, runtime=JAX, resources={"nvidia.com/gpu": 2})
    with pytest.raises(TimeoutError):
        client.wait(name, timeout_s=0)
    client.delete(name)
    with pytest.raises(BadInput, match="no job"):
        client.status(name)


def uses_an_import():
    return [os.getpid() for _ in range(2)]


def has_a_default(path=os.devnull):
    return path


@pytest.mark.parametrize(
    ("function", "options", "words"),
    [
        (uses_an_import, {}, "uses os from outside"),
        (has_a_default, {}, "uses os from outside"),
        (lambda: 1, {}, "plain `def`"),
        (print, {}, "plain `def`"),
        (total, {}, "missing a required argument"),
        (total, {"args": [object()]}, "JSON"),
        (total, {"args": ["x" * 100_000]}, "limit of 100,000 bytes"),
        (total, {"args": [1], "nodes": 0}, "numNodes: must be at least 1"),
        (total, {"args": [1], "resources": {"gpu": 1}}, "unknown resource"),
    ],
)
def test_what_cannot_travel_is_refused_at_once(function, options, words):
    with pytest.raises(BadInput, match=words):
        JobClient(local=True).submit(function, **options)
