"""Finds the real programs that tests run, or installs them from conda-forge into a cache."""

import asyncio
import fcntl
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

NAMES = ("etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler")
KUBERNETES = "1.34.3"
PACKAGES = [f"kubernetes-server=={KUBERNETES}", "etcd"]


class ProgramsMissingError(Exception):
    pass


@contextmanager
def skipping_if_missing():
    """Skip the test if programs cannot be had. In CI, fail it."""
    try:
        yield
    except ProgramsMissingError as missing:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(missing))


def find_programs():
    """Return the path of each of the control plane's programs, by name."""
    assets = os.environ.get("KUBEBUILDER_ASSETS")
    given = {name: path for name in NAMES if assets and (path := shutil.which(name, path=assets))}
    # KUBEBUILDER_ASSETS has no kube-scheduler, so there may only be gaps to fill.
    return given | conda_programs([name for name in NAMES if name not in given], PACKAGES, f"kubernetes-{KUBERNETES}")


def conda_programs(names, packages, folder=None):
    """Return each program's path by name: from PATH if all are there, or else from the packages, installed once."""
    found = {name: shutil.which(name) for name in names}
    return found if all(found.values()) else cached_programs(names, packages, folder)


def cached_programs(names, packages, folder=None):
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "moorage"
    return installed_programs(names, packages, cache / (folder or re.sub(r"[^\w.]+", "-", " ".join(packages))))


def installed_programs(names, packages, prefix):
    try:
        _install_once(packages, prefix)
    except Exception as error:
        raise ProgramsMissingError(
            f"{', '.join(names)} must be on PATH, since installing failed ({error}). "
            f"Run `micromamba create -p DIR -c conda-forge {' '.join(packages)}` and put DIR/bin on PATH."
        ) from error
    return {name: str(prefix / "bin" / name) for name in names}


def _install_once(packages, prefix):
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with (prefix.parent / f"{prefix.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (prefix / "complete").exists():
            # In a thread, since the caller may be inside an event loop.
            with ThreadPoolExecutor(1) as thread:
                thread.submit(asyncio.run, _install(packages, prefix)).result()
            (prefix / "complete").touch()


async def _install(packages, prefix):
    from rattler import VirtualPackage, install, solve

    records = await solve(["conda-forge"], packages, virtual_packages=VirtualPackage.detect())
    await install(records, prefix, show_progress=False)
