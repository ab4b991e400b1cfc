"""`moorage webhooks`: prints the MutatingWebhookConfiguration."""

from collections.abc import Collection
from pathlib import Path

from moorage.adapters.cli.printing.manifests import print_manifests
from moorage.adapters.registry import load_policy
from moorage.adapters.webhook.address import Address
from moorage.adapters.webhook.configuration import configuration


def print_webhooks(config: Path | None, serve: Collection[str], delegate: Collection[str], address: Address) -> None:
    _, policy = load_policy(config, serve=serve, delegate=delegate)
    print_manifests([configuration(policy, address)])
