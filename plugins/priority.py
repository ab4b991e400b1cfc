"""Tries workloads of higher priority first."""

from moorage.core.api import About, Order, hookimpl


@hookimpl
def moorage_about() -> About:
    return About(rank=20)


@hookimpl
def moorage_orders() -> list[Order]:
    return [Order(lambda workload: -workload.priority)]
