"""The features that a pod needs its node to declare in `status.declaredFeatures`, as kube-scheduler infers them."""

from collections.abc import Iterable

from moorage.core.decode.sizing import Container


def needed_features(containers: Iterable[Container], *, host_network: bool, host_users: bool) -> tuple[str, ...]:
    """Other features bear only on updates of a pod that has a node, which the API server checks."""
    features: tuple[str, ...] = ("UserNamespacesHostNetworkSupport",) if host_network and not host_users else ()
    for container in containers:
        for rule in container.restart_policy_rules:
            if rule.action == "RestartAllContainers":
                return ("RestartAllContainersOnContainerExits", *features)
    return features
