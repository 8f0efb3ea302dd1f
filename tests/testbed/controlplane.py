"""Runs a real Kubernetes control plane on loopback, as any user on Linux.

etcd, the API server, the controller manager and the scheduler are the real programs. The one node
is played by `tests.testbed.node`, which runs Headrace's pods as local processes.
"""

import os
import secrets
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest
import trustme
import yaml

from tests.testbed import PROJECT
from tests.testbed.cluster_client import BIN, SYSTEM, ClusterClient
from tests.testbed.node.kubeconfig import kubeconfig
from tests.testbed.waiting import free_port, wait_until

_HOST = "127.0.0.1"
_RESERVATION_PORT = 20999
# The API server refuses loopback addresses in endpoints, and the node sends no heartbeats.
_CONTROLLERS = "*,-endpoint,-endpointslice,-endpointslicemirroring,-nodelifecycle"


class ControlPlane(ClusterClient):
    gateway_port = 8080  # in the place of 80; see node/proxy.py

    def __init__(self, folder, network):
        super().__init__(folder)
        self._network = network
        self._api_port = free_port()
        self._etcd_url = f"http://{_HOST}:{free_port()}"
        self._daemons = {}

    def start(self):
        self._write_credentials()
        self._start_etcd()
        self._start_api_server()
        client = [f"--kubeconfig={self.env['KUBECONFIG']}", "--leader-elect=false"]
        client += ["--secure-port=0", "--kube-api-qps=200", "--kube-api-burst=300"]
        self._spawn("kube-scheduler", BIN / "kube-scheduler", *client)
        self._spawn(
            "kube-controller-manager",
            BIN / "kube-controller-manager",
            *client,
            f"--controllers={_CONTROLLERS}",
            "--service-account-private-key-file=accounts.key",
            "--root-ca-file=ca.crt",
            "--flex-volume-plugin-dir=volume-plugins",
        )
        node = ["-m", "tests.testbed.node", self.env["KUBECONFIG"], f"{self._network}.128.0/17"]
        self._spawn("node", sys.executable, *node)
        self._wait_for_path("/api/v1/namespaces/default/serviceaccounts/default")
        self._wait_for_path("/api/v1/nodes/node1")

    def stop(self):
        for name in reversed(list(self._daemons)):
            self._kill(name)

    @contextmanager
    def api_server_down(self):
        """Kills the API server, and starts it again afterwards."""
        self._kill("kube-apiserver")
        try:
            yield
        finally:
            self._start_api_server()

    def process_of(self, pod):
        """Finds the process that stands for a pod's container."""
        (container,) = pod["status"]["containerStatuses"]
        return psutil.Process(int(container["containerID"].removeprefix("pid://")))

    def system_logs(self):
        pod_logs = sorted(self.folder.glob(f"pods/{SYSTEM}/*/log"), key=os.path.getmtime)
        return "".join(_tail(log) for log in [self.folder / "node.log", *pod_logs])

    def _write_credentials(self):
        authority, token = trustme.CA(), secrets.token_hex()
        certificate = authority.issue_cert(_HOST)
        authority.cert_pem.write_to_path(self.folder / "ca.crt")
        certificate.private_key_and_cert_chain_pem.write_to_path(self.folder / "server.pem")
        # Any key can sign the service accounts' tokens.
        trustme.CA().private_key_pem.write_to_path(self.folder / "accounts.key")
        (self.folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        server = f"https://{_HOST}:{self._api_port}"
        config = kubeconfig(server, str(self.folder / "ca.crt"), token, "default")
        (self.folder / "admin.conf").write_text(yaml.safe_dump(config))

    def _start_etcd(self):
        peer_url = f"http://{_HOST}:{free_port()}"
        self._spawn(
            "etcd",
            BIN / "etcd",
            "--data-dir=etcd",
            "--unsafe-no-fsync",
            "--logger=zap",
            f"--listen-client-urls={self._etcd_url}",
            f"--advertise-client-urls={self._etcd_url}",
            f"--listen-peer-urls={peer_url}",
            f"--initial-advertise-peer-urls={peer_url}",
            f"--initial-cluster=default={peer_url}",
        )

    def _start_api_server(self):
        self._spawn(
            "kube-apiserver",
            BIN / "kube-apiserver",
            f"--etcd-servers={self._etcd_url}",
            f"--bind-address={_HOST}",
            f"--secure-port={self._api_port}",
            f"--advertise-address={_HOST}",  # or it looks for an outward interface
            "--endpoint-reconciler-type=none",
            f"--service-cluster-ip-range={self._network}.1.0/24",
            "--authorization-mode=RBAC",
            "--allow-privileged",
            "--enable-admission-plugins=OwnerReferencesPermissionEnforcement",
            "--disable-admission-plugins=TaintNodesByCondition",  # nothing would lift the taint
            "--token-auth-file=tokens.csv",
            "--tls-cert-file=server.pem",
            "--tls-private-key-file=server.pem",
            "--service-account-issuer=https://kubernetes.default.svc",
            "--service-account-key-file=accounts.key",
            "--service-account-signing-key-file=accounts.key",
        )
        self._wait_for_path("/readyz")

    def _spawn(self, name, *command):
        with (self.folder / f"{name}.log").open("a") as log:
            self._daemons[name] = psutil.Popen(
                command,
                cwd=self.folder,
                env=os.environ | {"PYTHONPATH": str(PROJECT)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def _kill(self, name):
        daemon = self._daemons.pop(name)
        with suppress(psutil.NoSuchProcess):
            daemon.suspend()  # so that the node starts no further pod
            for child in daemon.children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    child.kill()
            daemon.kill()
            daemon.wait(timeout=30)

    def _wait_for_path(self, path):
        def answers():
            for name, daemon in self._daemons.items():
                assert daemon.poll() is None, f"{name} exited\n{_tail(self.folder / f'{name}.log')}"
            return self.kubectl("get", "--raw", path, check=False).returncode == 0

        wait_until(answers, f"the API server to have {path}")


def _tail(log):
    return "\n".join([f"==> {log}", *log.read_text().splitlines()[-25:], ""])


@contextmanager
def _reserved_network():
    """Reserves a 127.N.0.0/16 for pods and Services, so that control planes run side by side."""
    with socket.socket() as reservation:
        for number in range(64, 255):
            with suppress(OSError):
                reservation.bind((f"127.{number}.0.1", _RESERVATION_PORT))
                break
        else:
            pytest.skip("needs all of 127.0.0.0/8 on the loopback, as Linux has it")
        yield f"127.{number}"


@contextmanager
def running(folder):
    """Starts an empty control plane with one node, and keeps its files in `folder`."""
    if not (BIN / "kube-apiserver").exists():
        pytest.skip("needs etcd and Kubernetes: tests/testbed/install.sh controlplane")
    with ExitStack() as stack:
        cluster = ControlPlane(folder, stack.enter_context(_reserved_network()))
        stack.callback(cluster.stop)
        cluster.start()
        yield cluster
