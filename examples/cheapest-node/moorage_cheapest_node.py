"""Prefers cheap nodes, and refuses those dearer than a pod's price cap.

Label nodes with example.com/cents-per-hour, and pods with example.com/max-cents-per-hour if they have a cap.
"""

from functools import partial

import msgspec

from moorage.core.api import About, Depends, Filter, NodeInfo, Pod, Refusal, Scorer, View, hookimpl, normalize

CAP = "example.com/max-cents-per-hour"


class Settings(msgspec.Struct, frozen=True, rename="camel"):
    price_label: str = "example.com/cents-per-hour"
    # What a node without the label is taken to cost.
    default_price: int = 0


@hookimpl
def moorage_about() -> About:
    return About(settings=Settings)


@hookimpl
def moorage_scorers(settings: Settings) -> list[Scorer]:
    def score(pod: Pod, info: NodeInfo, view: View) -> int:
        return price(info, settings)

    # It reads nothing of the pod and only the Node object, so it is asked once for each node.
    return [Scorer(score, reads=(), depends=Depends.NODE, weight=5, normalize=partial(normalize, reverse=True))]


@hookimpl
def moorage_filters(settings: Settings) -> list[Filter]:
    def check(pod: Pod, info: NodeInfo, view: View) -> Refusal | None:
        too_dear = price(info, settings) > int(pod.labels[CAP])
        return Refusal("node(s) cost more than the pod's cap") if too_dear else None

    return [Filter(check, when=lambda pod: CAP in pod.labels, reads=("labels",), depends=Depends.NODE)]


def price(info: NodeInfo, settings: Settings) -> int:
    label = info.node.labels.get(settings.price_label, "")
    return int(label) if label.isdecimal() else settings.default_price
