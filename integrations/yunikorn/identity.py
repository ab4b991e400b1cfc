"""Who submitted a pod. Only what our webhook has vouched for counts."""

from collections.abc import Sequence
from functools import lru_cache

import msgspec

from moorage.core.api import WEBHOOKS, Identity, Lookup, Pod
from moorage.integrations.shared.delegation import RAY_SCHEDULER
from moorage.integrations.yunikorn.keys import ROUTING_LABELS, SCHEDULER, USER_INFO

CONTROLLERS = "system:serviceaccount:kube-system:.*|system:kube-controller-manager"


class User(msgspec.Struct, frozen=True):
    """Who submitted a pod, as its annotation has it."""

    user: str = "nobody"
    groups: tuple[str, ...] = ()


def identity(trusted: str = CONTROLLERS) -> Identity:
    return Identity(
        scheduler=SCHEDULER,
        annotation=USER_INFO,
        encode=_encode,
        trusted=trusted,
        labels=(*ROUTING_LABELS, RAY_SCHEDULER),
    )


def user_of(pod: Pod, lookup: Lookup) -> User:
    """Return the pod's user, if our webhook vouched for that or the pod already ran when the webhook came."""
    if USER_INFO not in pod.annotations:
        return User()
    webhooks = lookup.get(WEBHOOKS, WEBHOOKS.only)
    if not (webhooks and webhooks.body and any(each.name == _WEBHOOK for each in webhooks.body.webhooks)):
        return User()
    vouched = pod.created >= webhooks.created or 0 < pod.started < webhooks.created
    return _decode(pod.annotations[USER_INFO]) if vouched else User()


def _encode(user: str, groups: Sequence[str]) -> str:
    return msgspec.json.encode(User(user, tuple(groups))).decode()


@lru_cache(maxsize=1024)
def _decode(text: str) -> User:
    try:
        found = msgspec.json.decode(text, type=User)
    except (msgspec.DecodeError, RecursionError):
        return User()
    return found if found.user else User()


_WEBHOOK = identity().webhook
