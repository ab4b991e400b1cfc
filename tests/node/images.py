"""Builds images with buildah, which needs no daemon, into archives that containerd can import.

No registry is asked. In place of python:3.11-slim, the base is made from Debian's packages.
"""

import json
import os
import resource
import ssl
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from tests.node.namespaces import isolated, run
from tests.node.programs import cached, node_programs

ROOT = Path(__file__).parents[2]
# The last release, from which the upgrade is tested.
RELEASED_COMMIT = "3b5fa685d55b2c2856a48fa4702a4f6effbb5422"
REPOSITORY = "localhost/moorage"
# Jobs run in it too, and so does each pod's sandbox, for which its command sleeps.
BASE = "localhost/python:3.11"
_SUITE = "bookworm"
_BASE_PACKAGES = ["python3", "python3-venv", "python-is-python3"]
_CA_BUNDLE = "/etc/ssl/certs/ca-certificates.crt"


class Version(NamedTuple):
    """Moorage as built from one source tree."""

    tag: str
    archive: Path
    chart: Path


def base_archive():
    return cached(f"base-{_SUITE}-{'-'.join(_BASE_PACKAGES)}.tar", _build_base)


def this_version(directory):
    _build(ROOT, "new", directory / "moorage.tar")
    return Version("new", directory / "moorage.tar", ROOT / "deploy" / "chart")


def released_version():
    """Return None if the checkout's history lacks the release."""
    if subprocess.run(["git", "-C", ROOT, "cat-file", "-e", RELEASED_COMMIT], capture_output=True).returncode:
        return None

    def make(folder):
        (folder / "source").mkdir(parents=True)
        run("git", "-C", ROOT, "archive", f"--output={folder.parent / 'source.tar'}", RELEASED_COMMIT)
        run("tar", "--extract", f"--file={folder.parent / 'source.tar'}", f"--directory={folder / 'source'}")
        _build(folder / "source", "released", folder / "moorage.tar")

    folder = cached(f"released-{RELEASED_COMMIT[:12]}", make)
    return Version("released", folder / "moorage.tar", folder / "source" / "deploy" / "chart")


def _build(source, tag, archive):
    base, name = base_archive(), f"{REPOSITORY}:{tag}"
    # pip must trust what this machine does, which may reach PyPI through a proxy.
    trusted = os.environ.get("PIP_CERT") or ssl.get_default_verify_paths().cafile or _CA_BUNDLE
    with _building(archive.parent) as (_, buildah):
        buildah("pull", f"docker-archive:{base}")
        options = [f"--build-arg=BASE={BASE}", "--pull=never", f"--volume={trusted}:{_CA_BUNDLE}:ro"]
        # By default it raises these limits, which not every root may.
        options += ["--ulimit=nofile={}:{}".format(*resource.getrlimit(resource.RLIMIT_NOFILE))]
        options += ["--ulimit=nproc={}:{}".format(*resource.getrlimit(resource.RLIMIT_NPROC))]
        buildah("build", f"--file={source / 'deploy' / 'Dockerfile'}", f"--tag={name}", *options, source)
        buildah("push", name, f"docker-archive:{archive}:{name}")


def _build_base(archive):
    with _building(archive.parent) as (run_inside, buildah):
        container = buildah("from", "scratch").strip()
        options = ["--variant=minbase", f"--include={','.join(_BASE_PACKAGES)}", '--aptopt=Acquire::Retries "5"']
        root = buildah("mount", container).strip()
        run_inside(node_programs()["mmdebstrap"], "--mode=root", *options, _SUITE, root)
        variables = ["PATH=/usr/local/bin:/usr/sbin:/usr/bin", f"PIP_CERT={_CA_BUNDLE}", "PIP_DEFAULT_TIMEOUT=180"]
        command = json.dumps(["sleep", "infinity"])
        buildah("config", *(f"--env={each}" for each in variables), f"--cmd={command}", container)
        buildah("commit", container, f"docker-archive:{archive}:{BASE}")


@contextmanager
def _building(output):
    """Yield namespaces with the machine's network, and a buildah in them whose storage is in memory."""
    with tempfile.TemporaryDirectory() as scratch, isolated(output, scratch, keep_network=True) as inside:
        inside.mount_empty("/var/lib", "/var/cache", "/run", "/dev/shm", scratch)
        if (resolver := Path("/etc/resolv.conf").resolve()).is_relative_to("/run"):
            inside.run("install", "-D", "--mode=644", "/dev/stdin", resolver, input=resolver.read_text())
        prefix = Path(node_programs()["buildah"]).parents[1]
        policy = prefix / "etc" / "containers" / "policy.json"
        storage = [f"--root={scratch}/storage", f"--runroot={scratch}/run", "--storage-driver=overlay"]
        variables = ["env", f"TMPDIR={scratch}", "BUILDAH_ISOLATION=chroot"]
        # It looks for netavark even when it sets up no network.
        variables.append(f"CONTAINERS_HELPER_BINARY_DIR={prefix / 'lib' / 'podman'}")

        def buildah(command, *arguments):
            trust = [] if command in ("config", "mount") else [f"--signature-policy={policy}"]
            return inside.run(*variables, node_programs()["buildah"], *storage, command, *trust, *arguments)

        yield (lambda *command: inside.run(*variables, *command)), buildah
