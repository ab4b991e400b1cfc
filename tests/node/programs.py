"""Fetches a node's programs into the cache, from conda-forge and from Debian.

Debian's packages are only unpacked, since installing containerd would start a daemon.
"""

import fcntl
import os
import shutil
import sysconfig
import tempfile
from functools import cache
from pathlib import Path

from tests.node.namespaces import isolated, run
from tests.support.programs import KUBERNETES, ProgramsMissingError, cached_programs, find_programs

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "moorage"
_CONDA_PACKAGES = [
    f"kubernetes-node=={KUBERNETES}",
    f"kubernetes-client=={KUBERNETES}",
    "buildah==1.43.0",
    "cni-plugins==1.3.0",
    "coredns==1.8.4",
    "netavark==1.17.2",
    "runc==1.4.1",
]
_CONDA_PROGRAMS = ["buildah", "coredns", "kube-proxy", "kubeadm", "kubectl", "kubelet", "runc"]
_DEBIAN_PACKAGES = ["containerd", "iproute2", "iptables", "mmdebstrap"]
_DEBIAN_PROGRAMS = {
    **{name: [name] for name in ("containerd", "containerd-shim-runc-v2", "ctr", "ip", "mmdebstrap")},
    **{name: ["xtables-nft-multi", name] for name in ("iptables", "iptables-restore", "iptables-save")},
}


def cached(name, make):
    """Return that path in the cache. If it is absent, `make` is given a path to write, which is then moved there."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (CACHE / name).exists():
            with tempfile.TemporaryDirectory(dir=CACHE, prefix="unfinished-") as scratch:
                make(Path(scratch) / name)
                (Path(scratch) / name).rename(CACHE / name)
    return CACHE / name


@cache
def node_programs():
    """Return the path of each program, by name."""
    if not shutil.which("apt-get"):
        raise ProgramsMissingError("a real node needs Debian, for its packages of containerd and of the base image")
    debian = cached("debian-" + "-".join(_DEBIAN_PACKAGES), _unpack)
    return (
        find_programs()
        | cached_programs(_CONDA_PROGRAMS, _CONDA_PACKAGES, f"node-{KUBERNETES}")
        | {name: str(debian / "bin" / name) for name in _DEBIAN_PROGRAMS}
    )


def cni_plugins():
    return Path(node_programs()["kubelet"]).parents[1] / "lib" / "cni"


def cdi_containerd():
    """Return a folder with Debian 13's containerd. A DRA driver hands over devices by CDI, which Debian 12's lacks."""

    def make(folder):
        root = folder.parent / "root"
        options = ["--mode=root", "--variant=extract", "--include=containerd", '--aptopt=Acquire::Retries "5"']
        with isolated(folder.parent, keep_network=True) as inside:
            inside.run("env", f"TMPDIR={folder.parent}", node_programs()["mmdebstrap"], *options, "trixie", root)
        folder.mkdir()
        for name in ("containerd", "containerd-shim-runc-v2"):
            shutil.copy(root / "usr" / "bin" / name, folder)

    return cached("debian-trixie-containerd", make)


def _unpack(prefix):
    """Unpack the packages, with the libraries that the machine lacks, and write a launcher for each program."""
    apt, root = prefix.parent / "apt", prefix / "root"
    for folder in (apt / "lists" / "partial", apt / "archives" / "partial", root, prefix / "bin"):
        folder.mkdir(parents=True)
    settings = {"Dir::State::Lists": apt / "lists", "Dir::Cache": apt, "Debug::NoLocking": 1, "Acquire::Retries": 5}
    apt_get = ["apt-get", "-qq", *(f"--option={key}={value}" for key, value in settings.items())]
    # Isolated, since apt's hooks write to /var.
    with isolated(apt, keep_network=True) as inside:
        download = ["install", "--download-only", "--reinstall", "--no-install-recommends", *_DEBIAN_PACKAGES]
        for arguments in (["update"], download):
            inside.run("env", f"TMPDIR={apt}", *apt_get, "--option=APT::Sandbox::User=root", *arguments)
    for package in (apt / "archives").glob("*.deb"):
        run("dpkg-deb", "--extract", package, root)
    libraries = f"lib/{sysconfig.get_config_var('MULTIARCH')}"
    for name, (program, *arguments) in _DEBIAN_PROGRAMS.items():
        path = next(each for each in ("usr/bin", "usr/sbin", "bin") if (root / each / program).exists())
        launcher = prefix / "bin" / name
        launcher.write_text(
            '#!/bin/sh\nroot="${0%/*}/../root"\n'
            f'export LD_LIBRARY_PATH="$root/usr/{libraries}:$root/{libraries}"\n'
            f'export XTABLES_LIBDIR="$root/usr/{libraries}/xtables"\n'
            f'exec "$root/{path}/{program}" {" ".join(arguments)} "$@"\n'
        )
        launcher.chmod(0o755)
