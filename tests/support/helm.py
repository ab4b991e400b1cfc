"""The real helm, and what it makes of the chart."""

import json
import os
import subprocess
from functools import cache
from pathlib import Path

import yaml

from moorage.adapters.registry import installed, registry_of
from moorage.core.config import parse_config
from tests.support.programs import conda_programs, skipping_if_missing

CHART = Path(__file__).parents[2] / "deploy" / "chart"
SYSTEMS = ["kai", "kueue", "volcano", "yunikorn"]


class HelmError(Exception):
    pass


@cache
def helm_program():
    with skipping_if_missing():
        return conda_programs(["helm"], ["kubernetes-helm==4.2.0"])["helm"]


def helm(*arguments, values=None):
    command = [helm_program(), *map(str, arguments), *([] if values is None else ["--values", "-"])]
    # Some of them would go before --kubeconfig, and lead to the cluster of whoever runs the tests.
    env = {name: value for name, value in os.environ.items() if not name.startswith("HELM_")}
    result = subprocess.run(command, input=json.dumps(values), env=env, capture_output=True, text=True, timeout=120)
    if result.returncode:
        raise HelmError("\n".join(line for line in result.stderr.splitlines() if "symbolic link" not in line))
    return result.stdout


def template(values=None, namespace="moorage-system", only=()):
    shown = (f"--show-only=templates/{name}.yaml" for name in only)
    return helm("template", "moorage", CHART, "--namespace", namespace, *shown, values=values)


def documents(text):
    return [each for each in yaml.load_all(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)) if each]


def rendered(values=None, namespace="moorage-system", only=()):
    return documents(template(values, namespace, only))


def one(objects, kind, name="moorage"):
    (found,) = (each for each in objects if (each["kind"], each["metadata"]["name"]) == (kind, name))
    return found


@cache
def widest_rbac():
    """Return the text of the chart's service account and rights, were it to serve and delegate to every system."""
    plain, delegating = (one(rendered({"delegate": names}, only=["rbac"]), "ClusterRole") for names in ([], SYSTEMS))
    extra = [rule for rule in delegating["rules"] if rule not in plain["rules"]]
    return template({"serve": SYSTEMS, "rbac": {"extraRules": extra}}, only=["rbac", "gpu-reservations"])


@cache
def _registry():
    return registry_of(installed().values())


def chosen_policy(values):
    """Return the policy that the main scheduler has with these values."""
    taken_up = _registry().take_up(values.get("serve", ()), values.get("delegate", ()))
    return _registry().build(_registry().resolve(parse_config(values.get("config", {})), also=taken_up))
