"""Runs a command of the copy that `install` made, as the job's account and with the job's own settings as defaults."""

import json
import os
import sys
from contextlib import suppress
from pathlib import Path

import click

from moorage.adapters.cli.main import main
from moorage.integrations.slurm.inside import CALLED_IN


def run() -> None:
    """The arguments are the copy's folder, and then those of `moorage`."""
    folder, *words = sys.argv[1:]
    defaults = json.loads(Path(folder, "defaults").read_text())
    # A home on a volume may have the submitter's own kubeconfig, which is for another machine.
    os.environ["KUBECONFIG"] = str(Path(folder, "kubeconfig"))
    with suppress(FileNotFoundError):
        os.environ[CALLED_IN] = str(Path.cwd())
    # A job's proxy leads out of the cluster.
    if any(name.lower() == "https_proxy" for name in os.environ):
        direct = (os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), os.environ.get("KUBERNETES_SERVICE_HOST"))
        os.environ["no_proxy"] = ",".join(filter(None, direct))

    def image() -> str | None:
        """Another profile brings its own."""
        profile = click.get_current_context().params.get("profile")
        return None if isinstance(profile, str) and profile != defaults["profile"] else defaults["image"]

    own = {name: value for name, value in defaults.items() if value} | {"image": image}
    main(words, prog_name="moorage", default_map={"sbatch": own})
