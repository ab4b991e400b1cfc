"""A real etcd, API server, kube-scheduler and kube-controller-manager, on loopback."""

import secrets
import socket
import ssl
import subprocess
import time
import urllib.request
from contextlib import ExitStack, contextmanager, suppress

import trustme
import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

SERVICE_ACCOUNT = "system:serviceaccount:moorage-system:moorage"
FRONT_PROXY = "front-proxy-client"
# The parts of Dynamic Resource Allocation that are off by default in Kubernetes 1.34.
DRA_GATES = (
    "DRAConsumableCapacity",
    "DRADeviceBindingConditions",
    "DRADeviceTaints",
    "DRAExtendedResource",
    "DRAPartitionableDevices",
)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def running(command, log_path, **options):
    with log_path.open("ab") as log:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **options)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def write_kubeconfig(path, server, token, ca=None):
    cluster = {"server": server} | ({"certificate-authority": str(ca)} if ca else {})
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
    }
    path.write_text(yaml.safe_dump(config))
    return path


class ControlPlane:
    def __init__(self, programs, directory, api_server_options=(), gates=()):
        """The feature `gates` are switched on in every program."""
        self._gates = [f"--feature-gates={gate}=true" for gate in gates]
        self._api_server_options = api_server_options
        self.programs = programs
        self.directory = directory
        self.admin_token, self.moorage_token = secrets.token_hex(), secrets.token_hex()
        self._port = free_port()
        self.url = f"https://127.0.0.1:{self._port}"
        self.ca = directory / "ca.pem"
        self._write_credentials()
        self.tls = ssl.create_default_context(cafile=self.ca)
        self.admin_kubeconfig = write_kubeconfig(directory / "admin.yaml", self.url, self.admin_token, self.ca)
        self.moorage_kubeconfig = write_kubeconfig(directory / "moorage.yaml", self.url, self.moorage_token, self.ca)
        self._etcd_url = f"http://127.0.0.1:{free_port()}"
        self._etcd, self._api_server = ExitStack(), ExitStack()

    def __enter__(self):
        peer = f"http://127.0.0.1:{free_port()}"
        command = [
            self.programs["etcd"],
            f"--data-dir={self.directory / 'etcd'}",
            "--unsafe-no-fsync",
            f"--listen-client-urls={self._etcd_url}",
            f"--advertise-client-urls={self._etcd_url}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
        ]
        with ExitStack() as on_failure:
            on_failure.push(self)
            self._etcd.enter_context(running(command, self.directory / "etcd.log"))
            self.start_api_server()
            on_failure.pop_all()
        return self

    def __exit__(self, *exception):
        self.stop_api_server()
        self._etcd.close()

    def start_api_server(self):
        here = self.directory
        command = [
            self.programs["kube-apiserver"],
            f"--etcd-servers={self._etcd_url}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--secure-port={self._port}",
            f"--tls-cert-file={here / 'server.pem'}",
            f"--tls-private-key-file={here / 'server.pem'}",
            f"--token-auth-file={here / 'tokens.csv'}",
            f"--client-ca-file={self.ca}",
            f"--requestheader-client-ca-file={here / 'proxy-ca.pem'}",
            f"--requestheader-allowed-names={FRONT_PROXY}",
            "--requestheader-username-headers=X-Remote-User",
            "--requestheader-uid-headers=X-Remote-Uid",
            "--requestheader-group-headers=X-Remote-Group",
            "--requestheader-extra-headers-prefix=X-Remote-Extra-",
            f"--proxy-client-cert-file={here / 'proxy.pem'}",
            f"--proxy-client-key-file={here / 'proxy.pem'}",
            "--authorization-mode=RBAC",
            "--service-cluster-ip-range=10.0.0.0/24",
            "--service-account-issuer=https://kubernetes.default.svc",
            f"--service-account-key-file={here / 'signing.pem'}",
            f"--service-account-signing-key-file={here / 'signing.pem'}",
            # Each of these waits for a controller that does not run here.
            "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition,StorageObjectInUseProtection",
            *self._gates,
            *self._api_server_options,
        ]
        process = self._api_server.enter_context(running(command, here / "apiserver.log"))
        deadline = time.monotonic() + 90
        while not (self._answers("/readyz") and self._answers("/api/v1/namespaces/default")):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"the API server did not start:\n{(here / 'apiserver.log').read_text()[-2000:]}")
            time.sleep(0.1)

    def stop_api_server(self):
        self._api_server.close()

    def kube_scheduler(self, scheduler_name, **settings):
        """Run kube-scheduler with no client-side rate limit to hold it back."""
        config = {
            "apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration",
            "leaderElection": {"leaderElect": False},
            "clientConnection": {"kubeconfig": str(self.admin_kubeconfig), "qps": 100_000, "burst": 100_000},
            "profiles": [{"schedulerName": scheduler_name}],
            **settings,
        }
        path = self.directory / "kube-scheduler.yaml"
        path.write_text(yaml.safe_dump(config))
        command = [self.programs["kube-scheduler"], f"--config={path}", "--secure-port=0", *self._gates]
        return running(command, self.directory / "kube-scheduler.log")

    def controller_manager(self, *controllers):
        command = [
            self.programs["kube-controller-manager"],
            f"--kubeconfig={self.admin_kubeconfig}",
            f"--controllers={','.join(controllers)}",
            "--leader-elect=false",
            "--secure-port=0",
            "--kube-api-qps=1000",
            *self._gates,
        ]
        return running(command, self.directory / "kube-controller-manager.log")

    def _write_credentials(self):
        self.authority = authority = trustme.CA()
        authority.cert_pem.write_to_path(self.ca)
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(self.directory / "server.pem")
        self.proxy_authority = trustme.CA()
        self.proxy_authority.cert_pem.write_to_path(self.directory / "proxy-ca.pem")
        proxy = self.proxy_authority.issue_cert("proxy.invalid", common_name=FRONT_PROXY)
        proxy.private_key_and_cert_chain_pem.write_to_path(self.directory / "proxy.pem")
        key = rsa.generate_private_key(public_exponent=65537, key_size=2048)
        pem = key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
        )
        (self.directory / "signing.pem").write_bytes(pem)
        users = f"{self.admin_token},admin,admin,system:masters\n{self.moorage_token},{SERVICE_ACCOUNT},moorage\n"
        (self.directory / "tokens.csv").write_text(users)

    def _answers(self, path):
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=self.tls)
        )
        request = urllib.request.Request(self.url + path, headers={"Authorization": f"Bearer {self.admin_token}"})
        with suppress(OSError), opener.open(request, timeout=2):
            return True
        return False
