"""Holds back pods with DRA resource claims, which need an allocator that Moorage does not have."""

from moorage.core.api import About, Cause, Pod, Precheck, View, hookimpl


@hookimpl
def moorage_about() -> About:
    return About(rank=30)


@hookimpl
def moorage_prechecks() -> list[Precheck]:
    return [Precheck(_refuse, when=lambda pod: pod.resource_claims, reads=("resource_claims",))]


def _refuse(pod: Pod, view: View) -> Cause:
    names = ", ".join(pod.resource_claims)
    return Cause(
        "ResourceClaimsUnsupported",
        f"Moorage does not allocate dynamic resource claims ({names}). If a device plugin offers the devices, ask for"
        " them in resources.limits instead; if only a DRA driver does, give the pod to default-scheduler",
    )
