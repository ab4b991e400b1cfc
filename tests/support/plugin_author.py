"""A plugin author's terminal: a throwaway environment on top of this one, which reaches no package index."""

import os
import site
import subprocess
import sysconfig
import venv
from pathlib import Path

_PROGRAMS = {
    "pip": "import runpy; runpy.run_module('pip', run_name='__main__', alter_sys=True)",
    "pytest": "import pytest; raise SystemExit(pytest.console_main())",
    "moorage": "from moorage.adapters.cli.main import main; main(prog_name='moorage')",
}
_SETTINGS = {
    "PIP_CONFIG_FILE": os.devnull,
    "PIP_NO_INDEX": "1",
    # pip gives this the value of `build_isolation`, so 0 is what turns that off.
    "PIP_NO_BUILD_ISOLATION": "0",
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "PIP_NO_CACHE_DIR": "1",
    "COLUMNS": "250",
}


class Terminal:
    def __init__(self, root):
        self.directory = root
        self._bin = root / "venv" / "bin"
        venv.create(root / "venv", symlinks=True)
        packages = Path(sysconfig.get_path("purelib", "venv", {"base": root / "venv"}))
        (packages / "outer.pth").write_text(f"import site; [*map(site.addsitedir, {site.getsitepackages()!r})]\n")
        for name, code in _PROGRAMS.items():
            (self._bin / name).write_text(f'#!/bin/sh\nexec "{self._bin}/python" -P -c "{code}" "$@"\n')
            (self._bin / name).chmod(0o755)

    def run(self, script, *, succeeds=True):
        """Return all that it prints. A `cd` lasts."""
        ambient = {name: value for name, value in os.environ.items() if not name.startswith(("PIP_", "PYTEST_"))}
        environment = ambient | _SETTINGS | {"PATH": f"{self._bin}{os.pathsep}{os.environ['PATH']}"}
        command = ["bash", "-ec", f"exec 2>&1\n{script}\npwd"]
        done = subprocess.run(command, cwd=self.directory, env=environment, stdout=subprocess.PIPE, text=True)
        assert (done.returncode == 0) == succeeds, done.stdout
        if succeeds:
            self.directory = Path(done.stdout.splitlines()[-1])
        return done.stdout
