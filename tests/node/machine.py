"""What a kubelet, containerd, kube-proxy or buildah would leave on the machine if it were not isolated.

Only those traces are looked at, since other programs may change the machine while the tests run.
"""

import re
import socket
from contextlib import suppress
from pathlib import Path

import psutil

from tests.node.namespaces import run
from tests.node.programs import node_programs
from tests.node.worker import SYSCTLS

_OURS = re.compile(r"kube|k8s|containerd|buildah|netns|cni|^(pods|nodes|node-\d)$", re.IGNORECASE)
_FOLDERS = [
    *(f"/var/lib/{name}" for name in ("cni", "containerd", "containers", "etcd", "kubelet", "volume-plugins")),
    *("/var/log/containers", "/var/log/pods", "/run/containerd", "/run/netns", "/opt/containerd", "/opt/cni"),
    *("/etc/cni", "/etc/kubernetes", "/usr/libexec/kubernetes"),
]
_NETWORK_SYSCTLS = ["net/ipv4/ip_forward", "net/ipv4/conf/all/route_localnet", "net/netfilter/nf_conntrack_max"]


def traces():
    sysctls = (Path("/proc/sys", name) for name in [*SYSCTLS, *_NETWORK_SYSCTLS])
    cgroups = (str(each) for pattern in ("*", "*/*") for each in Path("/sys/fs/cgroup").glob(pattern))
    rules = (line for line in run(node_programs()["iptables-save"]).splitlines() if line.startswith("-A"))
    mounts = Path("/proc/mounts").read_text().splitlines()
    return {
        "host name": socket.gethostname(),
        "sysctls": {str(path): path.read_text() for path in sysctls if path.exists()},
        "root's mount": [line for line in mounts if line.split()[1] == "/"],
        "mounts": _ours(mounts),
        "cgroups": _ours(cgroups),
        "iptables": _ours(rules),
        "interfaces": _ours(name for _, name in socket.if_nameindex()),
        "folders": [each for each in _FOLDERS if Path(each).exists()],
    }


def processes_beside(pid):
    """List the processes in that one's PID namespace, and their descendants, which those of containers are."""
    namespace, found = Path(f"/proc/{pid}/ns/pid").readlink(), set(psutil.Process(pid).children(recursive=True))
    for process in psutil.process_iter():
        with suppress(OSError):
            if Path(f"/proc/{process.pid}/ns/pid").readlink() == namespace:
                found.add(process)
    return found


def alive(processes):
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def _ours(names):
    return sorted(filter(_OURS.search, names))
