"""`moorage crds`: prints the CRDs in this folder."""

from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import yaml

from moorage.adapters.cli.printing.manifests import print_manifests
from moorage.adapters.webhook.address import CONVERT_PATH, Address, client_config
from moorage.core.errors import MoorageError, did_you_mean

_WITHOUT_CRDS = ("yunikorn",)


def print_crds(names: Sequence[str], webhook: Address | None) -> None:
    known = {each.name.removesuffix(".yaml"): each for each in files(__name__).iterdir() if each.name.endswith(".yaml")}
    for name in names:
        if name not in known and name not in _WITHOUT_CRDS:
            hint = did_you_mean(name, known) or f" (there are: {', '.join(sorted(known))})"
            raise MoorageError(f"this release has no CRDs for {name}{hint}")
    texts = (known[name].read_text(encoding="utf-8") for name in dict.fromkeys(names or ["moorage"]) if name in known)
    crds = [crd for text in texts for crd in yaml.safe_load_all(text)]
    for crd in crds:
        _configure_conversion(crd["spec"], webhook)
    print_manifests(crds)


def _configure_conversion(spec: dict[str, Any], webhook: Address | None) -> None:
    """Add the conversion webhook or, if there is none, keep only the storage version.

    Without a webhook the API server would only relabel an older version, and its renamed fields would be lost.
    """
    if webhook is None:
        spec["versions"] = [version for version in spec["versions"] if version["storage"]]
    elif len(spec["versions"]) > 1:
        called = {"conversionReviewVersions": ["v1"], "clientConfig": client_config(webhook, CONVERT_PATH)}
        spec["conversion"] = {"strategy": "Webhook", "webhook": called}
