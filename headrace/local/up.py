"""The life of `headrace up`: start, watch, drain."""

import logging
import signal
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from types import FrameType

import httpx
from rich.live import Live

from autoscaler.fleets.local.run_dir import RunDir
from headrace.local.manifest_watcher import ManifestWatcher
from headrace.local.progress import StartupDisplay
from headrace.local.supervisor import Supervisor
from headrace.terminal import err, start_logging
from headrace_core.errors import BadInput
from manifests.spec import EngineName
from serve.engines.choose import resolve_engine
from serve.server import listen, url_of

log = logging.getLogger(__name__)
_POLL_S = 0.2
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class _Signals:
    """The first stop signal asks for a drain, and Ctrl-C after that for the end at once."""

    def __init__(self) -> None:
        self.stopping = False
        for number in _STOP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, self._handle)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self.stopping and number == signal.SIGINT:
            self.ignore()
            raise KeyboardInterrupt
        self.stopping = True

    def ignore(self) -> None:
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)


def run_locally(
    paths: Sequence[Path],
    host: str,
    port: int,
    admin_port: int,
    engine: EngineName,
    max_queue: int,
    spares: int,
) -> None:
    start_logging()
    follower = ManifestWatcher(paths)
    for name in {service.engine if engine == "auto" else engine for service in follower.services}:
        resolve_engine(name, gpus=0)
    if port == admin_port != 0:
        raise BadInput(f"--port and --admin-port are both {port}; choose two ports")
    public, admin = listen(host, port), listen(host, admin_port, "--admin-port")
    url, admin_url = url_of(public), url_of(admin)
    signals = _Signals()
    with tempfile.TemporaryDirectory(prefix="headrace-") as folder:
        run_dir = RunDir(Path(folder))
        run_dir.save_services(follower.served)
        options = {
            "gateway": [f"--max-queue={max_queue}"],
            "autoscaler": [f"--engine={engine}", f"--spares={spares}"],
        }
        supervisor = Supervisor(run_dir, public, admin, options)
        try:
            log.info("the OpenAI API is at %s/v1, and the dashboard at %s", url, admin_url)
            log.info("`headrace logs` shows what the replicas say; Ctrl-C stops")
            with (
                httpx.Client(timeout=1, trust_env=False) as http,
                Live(
                    console=err, transient=True, auto_refresh=False, redirect_stdout=False
                ) as live,
            ):
                display = StartupDisplay(url, live)
                while not signals.stopping:
                    supervisor.revive()
                    if follower.poll():
                        log.info("the manifests or their keys changed")
                        run_dir.save_services(follower.served)
                    with suppress(httpx.HTTPError):
                        http.get(f"{url}/ready").raise_for_status()
                        display.show(http.get(f"{admin_url}/status").raise_for_status().json())
                    time.sleep(_POLL_S)
            log.info("finishing the requests under way; Ctrl-C again stops at once")
            supervisor.drain()
        finally:
            signals.ignore()
            supervisor.kill()
