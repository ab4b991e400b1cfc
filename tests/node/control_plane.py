"""A control plane with all its controllers and with DNS, on a bridge to which nodes connect.

Unlike tests/support/control_plane.py, it has a network namespace to itself, and so fixed addresses and the usual ports.
"""

import secrets
import ssl

from tests.node.programs import node_programs
from tests.support.control_plane import write_kubeconfig
from tests.support.programs import KUBERNETES

ADDRESS = "10.200.0.1"
BRIDGE = "nodes"
POD_RANGE, SERVICE_RANGE = "10.244.0.0/16", "10.96.0.0/16"
_COREFILE = """.:53 {{
    bind {address}
    errors
    kubernetes cluster.local in-addr.arpa {{
        kubeconfig {kubeconfig} test
    }}
}}
"""


class ControlPlane:
    """It has what `tests.support.kube.administering` needs, for a thread that has entered its network."""

    def __init__(self, namespaces, directory, gates):
        self._namespaces, self._directory, self.gates = namespaces, directory, gates
        self._gate_options = [f"--feature-gates={each}=true" for each in gates]
        self.certificates = directory / "pki"
        self.url, self.admin_token = f"https://{ADDRESS}:6443", secrets.token_hex()
        self.admin_kubeconfig = write_kubeconfig(
            directory / "admin.yaml", self.url, self.admin_token, self.certificates / "ca.crt"
        )
        self._make_network()
        self._write_credentials()
        self.tls = ssl.create_default_context(cafile=self.certificates / "ca.crt")

    def start_api_server(self):
        pki = self.certificates
        self._start("etcd", "--data-dir=/var/lib/etcd", "--unsafe-no-fsync")
        self._start(
            "kube-apiserver",
            *self._gate_options,
            "--etcd-servers=http://127.0.0.1:2379",
            f"--advertise-address={ADDRESS}",
            f"--service-cluster-ip-range={SERVICE_RANGE}",
            f"--tls-cert-file={pki / 'apiserver.crt'}",
            f"--tls-private-key-file={pki / 'apiserver.key'}",
            f"--client-ca-file={pki / 'ca.crt'}",
            f"--token-auth-file={self._directory / 'tokens.csv'}",
            "--authorization-mode=RBAC",
            "--service-account-issuer=https://kubernetes.default.svc.cluster.local",
            f"--service-account-key-file={pki / 'sa.pub'}",
            f"--service-account-signing-key-file={pki / 'sa.key'}",
            "--kubelet-preferred-address-types=InternalIP",
            f"--kubelet-client-certificate={pki / 'apiserver-kubelet-client.crt'}",
            f"--kubelet-client-key={pki / 'apiserver-kubelet-client.key'}",
            f"--requestheader-client-ca-file={pki / 'front-proxy-ca.crt'}",
            "--requestheader-allowed-names=front-proxy-client",
            "--requestheader-username-headers=X-Remote-User",
            "--requestheader-group-headers=X-Remote-Group",
            "--requestheader-extra-headers-prefix=X-Remote-Extra-",
            f"--proxy-client-cert-file={pki / 'front-proxy-client.crt'}",
            f"--proxy-client-key-file={pki / 'front-proxy-client.key'}",
        )

    def start_controllers(self):
        common = [f"--kubeconfig={self.admin_kubeconfig}", "--leader-elect=false", "--secure-port=0"]
        common += self._gate_options
        self._start("kube-scheduler", *common)
        self._start(
            "kube-controller-manager",
            *common,
            f"--root-ca-file={self.certificates / 'ca.crt'}",
            f"--service-account-private-key-file={self.certificates / 'sa.key'}",
            "--flex-volume-plugin-dir=/var/lib/volume-plugins",
            "--kube-api-qps=200",
            # A machine that stalls must not look like one that has lost its nodes.
            "--node-monitor-grace-period=10m",
        )
        corefile = self._directory / "Corefile"
        corefile.write_text(_COREFILE.format(address=ADDRESS, kubeconfig=self.admin_kubeconfig))
        self._start("coredns", "-conf", corefile)

    def ip(self, *lines):
        self._namespaces.run(node_programs()["ip"], "-batch", "-", input="\n".join(lines))

    def _make_network(self):
        self.ip(
            "link set lo up",
            # Without an address of its own, a bridge takes another whenever a node connects.
            f"link add {BRIDGE} address 02:00:00:00:00:01 up type bridge",
            f"address add {ADDRESS}/24 dev {BRIDGE}",
            # The Kubernetes programs want a default route. This one leads to no host.
            "route add default via 10.200.0.254",
        )

    def _write_credentials(self):
        (self._directory / "tokens.csv").write_text(f"{self.admin_token},admin,admin,system:masters\n")
        self._namespaces.run(
            *(node_programs()["kubeadm"], "init", "phase", "certs", "all"),
            f"--cert-dir={self.certificates}",
            f"--apiserver-advertise-address={ADDRESS}",
            f"--service-cidr={SERVICE_RANGE}",
            # Without it, kubeadm asks the internet.
            f"--kubernetes-version={KUBERNETES}",
        )

    def _start(self, name, *arguments):
        self._namespaces.start(node_programs()[name], *arguments, log=self._directory / f"{name}.log")
