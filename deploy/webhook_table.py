"""What `moorage webhooks` prints for every choice of --serve and --delegate, as a table for the chart.

Helm cannot run Moorage, and templates that worked the webhooks out would be a second implementation. Most of the text
recurs, so each piece is kept once, under its digest:

- `choices` names the webhooks of each choice, in order;
- `webhooks` names the parts of each;
- `parts` are a webhook's fields, or one of its match conditions, with @BLANKS@ for what other values decide.
"""

import hashlib
import json
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

from moorage.adapters.registry import installed, registry_of
from moorage.adapters.webhook.address import Service
from moorage.adapters.webhook.configuration import configuration
from moorage.adapters.webhook.identities import identities
from moorage.core.config import Config, PluginConfig
from moorage.core.framework.systems import System
from moorage.core.policy import Policy
from moorage.core.registry import Registry

SYSTEMS = ("kai", "kueue", "volcano", "yunikorn")
_BLANK_CONFIG = Config(
    scheduler_names=("@SCHEDULERS@",), plugins={"yunikorn": PluginConfig(settings={"trustedUsers": "@TRUSTED@"})}
)
_BLANK_SERVICE = Service(namespace="@NAMESPACE@")
_VARYING = ("rules", "objectSelector")


def choices() -> Iterator[tuple[list[str], list[str]]]:
    """Yield each pair of what is served and what is delegated to."""
    for modes in product(("off", "serve", "delegate"), repeat=len(SYSTEMS)):
        chosen = list(zip(SYSTEMS, modes, strict=True))
        yield [name for name, mode in chosen if mode == "serve"], [name for name, mode in chosen if mode == "delegate"]


def webhook_table() -> str:
    registry = registry_of(point for point in installed().values() if point.module.startswith("moorage."))
    everything = _policy(registry, Config(), SYSTEMS, ())
    systems = (each for _, each in everything.systems if isinstance(each, System) and each.scheduler)
    by_choice: dict[str, str] = {}
    webhooks: dict[str, Any] = {}
    parts: dict[str, Any] = {}
    for serve, delegate in choices():
        split = (
            " ".join(_kept(part, parts) for part in _parts(webhook))
            for webhook in _with_blanks(_policy(registry, _BLANK_CONFIG, serve, delegate))
        )
        choice = f"serve={','.join(serve)} delegate={','.join(delegate)}"
        by_choice[choice] = " ".join(_kept(each, webhooks) for each in split)
    facts = {
        "generatedBy": "make chart",
        "schedulers": [{"system": each.name, "name": each.scheduler} for each in systems],
        "shapedBy": sorted(
            name for name in registry.ordered(Config()) if {"jobs", "webhooks"} & {*registry.hooks(name)}
        ),
        "trustedUsers": identities(everything)[0].trusted,
    }
    sections = {"choices": by_choice, "webhooks": webhooks, "parts": parts}
    lines = [f'"{key}": {json.dumps(value)}' for key, value in facts.items()]
    lines += [f'"{key}": {_an_entry_a_line(value)}' for key, value in sections.items()]
    return "{\n" + ",\n".join(lines) + "\n}\n"


def _policy(registry: Registry, config: Config, serve: Sequence[str], delegate: Sequence[str]) -> Policy:
    return registry.build(registry.resolve(config, also=registry.take_up(serve, delegate)))


def _with_blanks(policy: Policy) -> list[dict[str, Any]]:
    text = json.dumps(configuration(policy, _BLANK_SERVICE)["webhooks"])
    exempt = json.dumps(sorted([_BLANK_SERVICE.namespace, "kube-system", Service().namespace]))
    names_in_cel = json.dumps(json.dumps(policy.record.scheduler_names))[1:-1]
    return list(json.loads(text.replace(exempt, '"@EXEMPT@"').replace(names_in_cel, "@SCHEDULERS@")))


def _parts(webhook: dict[str, Any]) -> list[dict[str, Any]]:
    rest = {field: value for field, value in webhook.items() if field not in (*_VARYING, "matchConditions")}
    return [rest, *({field: webhook[field]} for field in _VARYING), *webhook["matchConditions"]]


def _kept(piece: object, pieces: dict[str, Any]) -> str:
    digest = hashlib.sha256(json.dumps(piece).encode()).hexdigest()[:6]
    if pieces.setdefault(digest, piece) != piece:
        raise ValueError("two pieces have one digest; keep more of its digits")
    return digest


def _an_entry_a_line(entries: dict[str, Any]) -> str:
    return "{\n" + ",\n".join(f' "{key}": {json.dumps(value)}' for key, value in sorted(entries.items())) + "\n}"
