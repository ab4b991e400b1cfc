"""A Slurm job's init container. It copies Moorage's client into a folder that the job's container mounts.

The copy has its own Python, C library and dynamic loader, so it runs whatever the job's image has.
"""

import importlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import httpx2

# These import all the libraries that the commands need, which are a small part of the scheduler's.
_MODULES = ("main", "submit.create", "submit.wait", "jobs.sacct", "jobs.scontrol", "jobs.sinfo", "jobs.starts")
_NEEDLESS = shutil.ignore_patterns(
    *("site-packages", "dist-packages", "test", "_test*", "config-3*", "*.opt-?.pyc", "idlelib", "*tkinter*"),
    *(
        "turtledemo",
        "ensurepip",
        "lib2to3",
        "distutils",
        "pydoc_data",
        "unittest",
        "_sqlite3*",
        "*curses*",
        "readline*",
    ),
)
# The job's OpenSSL settings are for its own library. putenv leaves os.environ, which --export reads, as it was.
_START = """import os
os.putenv("OPENSSL_CONF", os.devnull)
from moorage.adapters.cli.inside.run import run
run()"""


def install(folder: Path, account: str, namespace: str, defaults: str) -> None:
    """Fill the folder. `account` is where the job will find its token, and `defaults` is JSON for its sbatch."""
    python, libraries = folder / "bin" / "python", folder / "lib"
    standard = libraries / f"python{sysconfig.get_python_version()}"
    source = sysconfig.get_path("stdlib")
    shutil.copytree(source, standard, ignore=_NEEDLESS, ignore_dangling_symlinks=True, dirs_exist_ok=True)
    python.parent.mkdir(exist_ok=True)
    shutil.copy(sys.executable, python)
    # Builds of Python differ in where they look for other packages.
    _copy_packages(standard)
    loader = _copy_libraries([Path(sys.executable).resolve(), *standard.rglob("*.so")], libraries)

    (folder / "kubeconfig").write_text(json.dumps(_kubeconfig(account, namespace)))
    (folder / "defaults").write_text(defaults)
    start = [str(loader), "--library-path", str(libraries), str(python), "-I", "-S", "-X", "utf8", "-c"]
    command = shlex.join([*start, _START, str(folder)])
    (folder / "run").write_text(f'#!/usr/bin/env bash\nunset LD_PRELOAD\nexec {command} "$@"\n')
    (folder / "run").chmod(0o755)
    # This proves the copy, and leaves its bytecode, which the job's user may not be able to write. It takes this
    # process's place, since the container has only the job's memory.
    os.execv(loader, [*start, "from moorage.adapters.cli.inside.install import import_all; import_all()"])


def _copy_packages(target: Path) -> None:
    for source in _imported_packages():
        if source.is_dir():
            shutil.copytree(source, target / source.name, dirs_exist_ok=True)
        else:
            shutil.copy2(source, target)
        # Some ask for their own version.
        with suppress(PackageNotFoundError):
            about = f"Name: {source.stem}\nVersion: {version(source.stem)}\n"
            (target / f"{source.stem}.dist-info").mkdir(exist_ok=True)
            (target / f"{source.stem}.dist-info" / "METADATA").write_text(about)


def import_all() -> None:
    """Import all that the commands need."""
    for name in _MODULES:
        importlib.import_module(f"moorage.adapters.cli.{name}")
    importlib.import_module("yaml")
    # It imports its transport only now.
    httpx2.Client(trust_env=False).close()


def _imported_packages() -> Iterator[Path]:
    import_all()
    for name, module in list(sys.modules.items()):
        is_library = "." not in name and name not in sys.stdlib_module_names and not name.startswith("_")
        if is_library and name != "sitecustomize":
            yield from map(Path, filter(None, getattr(module, "__path__", [getattr(module, "__file__", None)])))


def _copy_libraries(programs: list[Path], target: Path) -> Path:
    """Copy the shared libraries that these link to, and return the copy of the loader."""
    # ldd fails if any of them links to nothing.
    listing = subprocess.run(["ldd", *programs], capture_output=True, text=True, check=False).stdout
    for name, path in set(re.findall(r"(?m)^\s+([^\s/]+) => (/\S+)", listing)):
        shutil.copy(path, target / name)
    loader = Path(re.findall(r"(?m)^\s+(/\S+/ld-\S+)", listing)[0])
    return Path(shutil.copy(loader, target))


def _kubeconfig(account: str, namespace: str) -> dict[str, object]:
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ.get("KUBERNETES_SERVICE_PORT", "443")
    server = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
    return {
        "current-context": "job",
        "contexts": [{"name": "job", "context": {"cluster": "job", "user": "job", "namespace": namespace}}],
        "clusters": [{"name": "job", "cluster": {"server": server, "certificate-authority": f"{account}/ca.crt"}}],
        "users": [{"name": "job", "user": {"tokenFile": f"{account}/token"}}],
    }


if __name__ == "__main__":
    install(Path(sys.argv[1]), *sys.argv[2:])
