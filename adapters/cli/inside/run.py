"""Runs a command of the copy that `install` made, as the job's account and with the job's own settings as defaults."""

import json
import os
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import click

from moorage.adapters.cli.jobs.slurm_path import ONLY_ANSWERS
from moorage.adapters.cli.main import main
from moorage.integrations.slurm.inside import CALLED_IN


def run() -> None:
    """The arguments are the copy's folder, and then those of `moorage`."""
    folder, *words = sys.argv[1:]
    if words[0] in ONLY_ANSWERS:
        text, status = ONLY_ANSWERS[words[0]]
        click.echo(text, err=True)
        sys.exit(status)
    defaults = json.loads(Path(folder, "defaults").read_text())
    profile = defaults.pop("profile")
    # A home on a volume may have the submitter's own kubeconfig, which is for another machine.
    os.environ["KUBECONFIG"] = str(Path(folder, "kubeconfig"))
    with suppress(FileNotFoundError):
        os.environ[CALLED_IN] = str(Path.cwd())
    # A job's proxy leads out of the cluster.
    if any(name.lower() == "https_proxy" for name in os.environ):
        direct = (os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), os.environ.get("KUBERNETES_SERVICE_HOST"))
        os.environ["no_proxy"] = ",".join(filter(None, direct))

    def of_own_profile(name: str) -> object:
        """Another profile has its own image and containers."""
        chosen = click.get_current_context().params.get("profile")
        return None if isinstance(chosen, str) and chosen != profile else defaults[name]

    own = {name: partial(of_own_profile, name) for name in defaults} | ({"profile": profile} if profile else {})
    main(words, prog_name="moorage", default_map={"sbatch": own})
