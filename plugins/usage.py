"""Reads who submitted a workload, and keeps the totals of what was used in the cluster, as UsageRecords."""

from typing import Any

from msgspec.structs import replace

from moorage.core.api import USAGE_RECORD, About, Annotator, Kind, Membership, hookimpl
from moorage.plugins.keys import key_annotator

_SERVICE_ACCOUNT = "system:serviceaccount:"
_LONGEST_NAME = 256


@hookimpl
def moorage_about() -> About:
    return About(rank=35)


@hookimpl
def moorage_kinds() -> list[Kind[Any]]:
    return [USAGE_RECORD]


@hookimpl
def moorage_annotators() -> list[Annotator]:
    return [key_annotator("user", _with_user)]


def _with_user(membership: Membership, name: str) -> Membership:
    """A namespace's service accounts are one user, since whoever may edit the namespace can make any number."""
    if name.startswith(_SERVICE_ACCOUNT):
        name = "system:serviceaccounts:" + name.removeprefix(_SERVICE_ACCOUNT).partition(":")[0]
    return replace(membership, user=name[:_LONGEST_NAME])
