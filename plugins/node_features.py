"""Refuses nodes that do not declare a feature that the pod needs, since their kubelets would fail it."""

from moorage.core.api import About, Depends, Filter, NodeInfo, Pod, Refusal, View, hookimpl


@hookimpl
def moorage_about() -> About:
    return About(rank=135)


@hookimpl
def moorage_filters() -> list[Filter]:
    return [Filter(_check, when=lambda pod: pod.node_features, reads=("node_features",), depends=Depends.NODE)]


def _check(pod: Pod, info: NodeInfo, view: View) -> Refusal | None:
    missing = [feature for feature in pod.node_features if feature not in info.node.features]
    return Refusal(f"node(s) didn't declare the feature {missing[0]}") if missing else None
