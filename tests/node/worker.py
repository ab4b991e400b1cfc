"""A node: a kubelet, containerd and kube-proxy, with a network namespace and a /var/lib of their own.

The machine's cgroups are read-only here, so the node enforces no limit of CPU or memory.
"""

import json
from pathlib import Path
from typing import NamedTuple

import yaml

from tests.node.control_plane import ADDRESS, BRIDGE, POD_RANGE
from tests.node.images import BASE
from tests.node.programs import cni_plugins, node_programs

SOCKET = "/run/containerd/containerd.sock"
_AGAIN = Path(__file__).with_name("again.sh")
# The kubelet sets these unless it reads these values, so it is shown files that have them.
SYSCTLS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/keys/root_maxbytes": 25_000_000,
}
_CONTAINERD = """version = 2
[plugins."io.containerd.internal.v1.opt"]
path = "/var/lib/containerd/opt"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{sandbox}"
disable_cgroup = true
disable_apparmor = true
restrict_oom_score_adj = true
{cdi}
cni = {{ bin_dir = "{plugins}", conf_dir = "{directory}/cni" }}
"""


class Dra(NamedTuple):
    """What gives a node its GPUs by Dynamic Resource Allocation: the example driver, and a containerd with CDI."""

    driver: Path
    containerd_folder: Path
    gpus: int


class Worker:
    def __init__(self, number, namespaces, plane, directory, dra):
        self.name = f"node-{number}"
        self.address, self.pod_range = f"10.200.0.{10 + number}", f"10.244.{number}.0/24"
        self._plane, self._directory, self._dra = plane, directory / self.name, dra
        self._programs = node_programs()
        if dra:
            self._programs = self._programs | {
                "containerd": dra.containerd_folder / "containerd",
                "dra-driver": dra.driver,
            }
        for folder in ("bin", "cni", "log"):
            (self._directory / folder).mkdir(parents=True)
        self._host = host = namespaces.host(self.name)
        host.mount_empty("/run", "/var/lib")
        host.bind(self._directory / "log", "/var/log")
        for name, value in SYSCTLS.items():
            host.bind(self._write(Path(name).name, f"{value}\n"), f"/proc/sys/{name}")
        self.ip(
            "link set lo up",
            # Process 1 is on the control plane's network.
            f"link add eth0 type veth peer name {self.name} netns 1",
            f"address add {self.address}/24 dev eth0",
            "link set eth0 up",
            f"route add default via {ADDRESS}",
        )
        plane.ip(f"link set {self.name} master {BRIDGE} up")
        # A pod's call to a Service may lead to a pod on the same bridge, whose reply must be translated too.
        forwarding = ["/proc/sys/net/ipv4/ip_forward", "/proc/sys/net/bridge/bridge-nf-call-iptables"]
        host.run("tee", *forwarding, input="1")

    def ip(self, *lines):
        self._host.run(self._programs["ip"], "-batch", "-", input="\n".join(lines))

    def start_containerd(self):
        runc = self._write("bin/runc", f'#!/bin/sh\nexec "{self._programs["runc"]}" --rootless=true "$@"\n')
        runc.chmod(0o755)
        addresses = {"type": "host-local", "subnet": self.pod_range, "routes": [{"dst": "0.0.0.0/0"}]}
        bridge = {"type": "bridge", "bridge": "pods", "isGateway": True, "hairpinMode": True, "ipam": addresses}
        self._write("cni/pods.conflist", json.dumps({"cniVersion": "0.4.0", "name": "pods", "plugins": [bridge]}))
        cdi = "enable_cdi = true" if self._dra else ""
        config = _CONTAINERD.format(sandbox=BASE, cdi=cdi, plugins=cni_plugins(), directory=self._directory)
        self._start("containerd", f"--config={self._write('containerd.toml', config)}")

    def load(self, archive):
        self._host.run(
            self._programs["ctr"], "--connect-timeout=60s", "--namespace=k8s.io", "images", "import", archive
        )

    def kill(self, container):
        self._host.run(self._programs["ctr"], "--namespace=k8s.io", "tasks", "kill", "--signal=SIGKILL", container)

    def start_kubelet(self):
        kubelet = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "containerRuntimeEndpoint": f"unix://{SOCKET}",
            "authentication": {"x509": {"clientCAFile": str(self._plane.certificates / "ca.crt")}},
            "authorization": {"mode": "AlwaysAllow"},
            "clusterDNS": [ADDRESS],
            "clusterDomain": "cluster.local",
            "resolvConf": "",
            "volumePluginDir": "/var/lib/volume-plugins",
            # These let it run with read-only cgroups.
            "cgroupsPerQOS": False,
            "enforceNodeAllocatable": [],
            "featureGates": dict.fromkeys(["KubeletInUserNamespace", *self._plane.gates], True),
            "oomScoreAdj": 0,
            "failSwapOn": False,
            # How full the machine is must not cost an image or a pod.
            "imageGCHighThresholdPercent": 100,
            "evictionHard": {"memory.available": "0%"},
        }
        config = self._write("kubelet.yaml", yaml.safe_dump(kubelet))
        kubeconfig = f"--kubeconfig={self._plane.admin_kubeconfig}"
        self._start("kubelet", f"--config={config}", kubeconfig, f"--node-ip={self.address}", again=True)
        self._start(
            "kube-proxy",
            kubeconfig,
            "--proxy-mode=iptables",
            f"--cluster-cidr={POD_RANGE}",
            "--oom-score-adj=0",
            # With 0 it leaves the kernel's settings alone.
            "--conntrack-max-per-core=0",
            "--conntrack-tcp-timeout-established=0",
            "--conntrack-tcp-timeout-close-wait=0",
        )

    def start_dra_driver(self):
        """Start it after the kubelet, which makes the folder in which it registers. It listens only on Unix sockets."""
        self._start(
            "dra-driver",
            f"--kubeconfig={self._plane.admin_kubeconfig}",
            f"--node-name={self.name}",
            f"--num-devices={self._dra.gpus}",
            "--cdi-root=/run/cdi",
            "--healthcheck-port=-1",
        )

    def _write(self, name, text):
        (self._directory / name).write_text(text)
        return self._directory / name

    def _start(self, name, *arguments, again=False):
        # containerd must find the shim of its own version first.
        path = [self._directory / "bin", *(Path(self._programs[each]).parent for each in ("containerd", "iptables"))]
        log = self._directory / f"{name}.log"
        self._host.start(*([_AGAIN, log] if again else []), self._programs[name], *arguments, log=log, path=path)
