"""One gateway of two worker processes, read by the autoscaler of an `up`."""

import json
import signal
from contextlib import closing, contextmanager
from pathlib import Path

import httpx
import psutil
import pytest

from autoscaler.fleets.local.run_dir import RunDir
from serve.protocol import TOKEN_VARIABLE
from tests.system.synthetic import SHORT_REQUEST, synthetic_service
from tests.testbed.product import HEADRACE, Running, headrace, metric, up, write
from tests.testbed.streams import assert_finished, open_stream
from tests.testbed.waiting import free_port

pytestmark = pytest.mark.heavy


class Gateway(Running):
    def __init__(self, autoscaler_url, token, *flags):
        port, admin_port = free_port(), free_port()
        self.admin_url = f"http://127.0.0.1:{admin_port}"
        command = [*HEADRACE, "gateway", f"--port={port}", f"--admin-port={admin_port}", *flags]
        super().__init__(
            [*command, f"--autoscaler-url={autoscaler_url}"], port, {TOKEN_VARIABLE: token}
        )

    def workers(self):
        paths = httpx.get(f"{self.admin_url}/load", timeout=60).json()
        return [psutil.Process(int(path.rpartition("/")[2])) for path in paths]

    def have_all_started(self):
        urls = (f"{self.admin_url}/workers/{worker.pid}/load" for worker in self.workers())
        return all(httpx.get(url).is_success for url in urls)

    @contextmanager
    def client_of(self, worker):
        """Yields a client whose one connection is to this worker, once that has its routes."""
        limits = httpx.Limits(keepalive_expiry=None)
        with httpx.Client(base_url=self.url, timeout=180, limits=limits) as client:
            others = set(self.workers()) - {worker}
            for other in others:
                other.suspend()
            self.wait_until(lambda: client.get("/ready").is_success, "the worker's routes")
            for other in others:
                other.resume()
            yield client


def test_workers_serve_are_counted_are_replaced_and_drain(tmp_path):
    with up(write(tmp_path / "demo.yaml", synthetic_service(maxReplicas=1))) as system:
        system.wait_for(ready=1)
        (autoscaler,) = system.processes("--run-dir=")
        token = autoscaler.environ()[TOKEN_VARIABLE]
        (run_dir,) = (a.partition("=")[2] for a in autoscaler.cmdline() if "--run-dir=" in a)
        with closing(Gateway(system.admin_url, token, "--workers=2")) as gateway:
            first, second = gateway.wait_until(gateway.workers)
            gateway.wait_until(gateway.have_all_started)
            RunDir(Path(run_dir)).save_gateway_urls([gateway.admin_url])

            def billed():
                rows = json.loads(headrace("usage", "--json", "--url", system.admin_url).stdout)
                return sum(row["requests"] for row in rows)

            with gateway.client_of(first) as one, gateway.client_of(second) as other:
                for client in (one, other):
                    client.post("/v1/completions", json=SHORT_REQUEST).raise_for_status()
                for worker in (first, second):
                    name = "headrace_gateway_arrivals_total"
                    assert metric(gateway.admin_url, name, worker=str(worker.pid)) == 1
            (probe,) = httpx.get(f"{gateway.admin_url}/reachability", timeout=60).json()
            assert probe["service"] == "default/demo"
            system.wait_until(lambda: billed() == 2, "both workers' usage")
            with (
                gateway.client_of(first) as one,
                gateway.client_of(second) as other,
                open_stream(one),
                open_stream(other),
            ):
                system.wait_for(running=2)

            first.kill()
            gateway.wait_until(lambda: not first.is_running(), "the worker to be reaped")
            gateway.wait_until(lambda: set(gateway.workers()) - {first, second}, "a successor")
            gateway.wait_until(gateway.have_all_started)
            (successor,) = set(gateway.workers()) - {second}
            with gateway.client_of(successor) as one, open_stream(one, max_tokens=300) as stream:
                gateway.process.send_signal(signal.SIGTERM)
                assert_finished(stream)
            assert gateway.process.wait(timeout=120) == 0
            assert not successor.is_running() and not second.is_running()


def test_a_worker_without_routes_takes_no_connection():
    with closing(Gateway(f"http://127.0.0.1:{free_port()}", "token", "--one-of=2")) as worker:
        worker.wait_until(lambda: "no routes from" in worker.output)
        assert httpx.get(f"{worker.admin_url}/load", timeout=60).is_success
        with pytest.raises(httpx.ReadTimeout):
            worker.http.get("/health", timeout=httpx.Timeout(60, read=0.5))
        worker.process.terminate()
        assert worker.process.wait(timeout=120) == 0


def test_a_gateway_runs_no_more_workers_than_its_memory_holds():
    flags = "--workers=8", "--gateway-memory=512Mi"
    with closing(Gateway(f"http://127.0.0.1:{free_port()}", "token", *flags)) as gateway:
        assert gateway.wait_until(lambda: httpx.get(f"{gateway.admin_url}/load").json())["boot_id"]
        assert "room for 1 of the 8 workers" in gateway.output
