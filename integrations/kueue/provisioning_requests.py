"""The manifests with which a job asks an autoscaler for nodes: a ProvisioningRequest, and its PodTemplates."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec

from moorage.core.api import Companion, Grant, Kind, Manifest, Object
from moorage.integrations.kueue.keys import GATE, MANAGED
from moorage.integrations.kueue.objects import PROVISIONING_REQUEST, VERSION, ProvisioningConfigSpec, Request, Workload
from moorage.integrations.kueue.templates import bare_template

# Identifies the reservation that a request was made for, since the next one's may have the same name.
RESERVATION = "moorage.dev/quota-reservation"

_POD_TEMPLATE: Kind[None] = Kind("v1", "PodTemplate", "podtemplates")
_LONGEST_NAME = 247
_CONTAINERS = ("initContainers", "containers")
_SCHEDULING_FIELDS = ("nodeSelector", "tolerations", "affinity", "resourceClaims", "resources")

_Templates = Mapping[str, Manifest]


def shortened(name: str) -> str:
    """Cut a name as Kueue does, so that its requests are taken over."""
    if len(name) <= _LONGEST_NAME:
        return name
    return f"{name[:_LONGEST_NAME]}-{hashlib.sha1(name.encode(), usedforsecurity=False).hexdigest()[:5]}"


def deletion_of(request: Object[Request]) -> Companion:
    names = [each.pod_template_ref.name for each in request.body.spec.pod_sets] if request.body else []
    # Moorage may delete more than whoever wrote the request, so it deletes only the names that it would have given.
    own = (name for name in names if name.startswith(f"ppt-{request.name}-"[:_LONGEST_NAME]))
    templates = tuple(Companion(kind=_POD_TEMPLATE, name=name, exists=True) for name in own)
    return Companion(
        kind=PROVISIONING_REQUEST, name=request.name, exists=True, stamp=request.uid, delete=True, attachments=templates
    )


@dataclass(frozen=True, kw_only=True)
class WantedRequest:
    """The request that one check needs for one reservation.

    Attributes:
        grants: Those of the roles that need nodes.
    """

    name: str
    workload: Object[Workload]
    config: ProvisioningConfigSpec
    parameters: Mapping[str, str]
    grants: tuple[Grant, ...]
    reservation: str

    def is_met_by(self, request: Object[Request]) -> bool:
        """One that Kueue made does not name its reservation."""
        if request.body is None or request.annotations.get(RESERVATION, self.reservation) != self.reservation:
            return False
        spec = request.body.spec
        return (spec.provisioning_class_name, spec.parameters) == (self.config.provisioning_class_name, self.parameters)

    def creation(self) -> Companion:
        templates = tuple(
            Companion(
                kind=_POD_TEMPLATE, name=self._template_name(role), exists=False, body=partial(self._template, role)
            )
            for role in (grant.role for grant in self.grants)
        )
        return Companion(
            kind=PROVISIONING_REQUEST,
            name=self.name,
            exists=False,
            body=self._request,
            stamp=self.reservation,
            attachments=templates,
        )

    def _template_name(self, role: str) -> str:
        return shortened(f"ppt-{self.name}-{role}")

    def _request(self, templates: _Templates) -> Manifest:
        pod_sets = [
            {"podTemplateRef": {"name": self._template_name(role)}, "count": count}
            for role, (_, count) in self._pod_sets(templates).items()
        ]
        spec = {"provisioningClassName": self.config.provisioning_class_name, "parameters": dict(self.parameters)}
        return {**self._head(PROVISIONING_REQUEST, self.name), "spec": {**spec, "podSets": pod_sets}}

    def _template(self, role: str, templates: _Templates) -> Manifest:
        """It is empty for a role that was merged into an earlier one."""
        pod_set = self._pod_sets(templates).get(role)
        return {**self._head(_POD_TEMPLATE, self._template_name(role)), "template": pod_set[0]} if pod_set else {}

    def _head(self, kind: Kind[Any], name: str) -> Manifest:
        owner = {"apiVersion": VERSION, "kind": "Workload", "name": self.workload.name, "uid": self.workload.uid}
        metadata = {
            "name": name,
            "labels": {MANAGED: "true"},
            "annotations": {RESERVATION: self.reservation},
            "ownerReferences": [{**owner, "controller": True}],
        }
        return {"apiVersion": kind.api_version, "kind": kind.name, "metadata": metadata}

    def _pod_sets(self, templates: _Templates) -> dict[str, tuple[Manifest, int]]:
        """Return each pod set's template and count, under the first of the roles that the merge policy joins in it."""
        pod_sets: dict[str, tuple[Manifest, int]] = {}
        first_roles: dict[bytes, str] = {}
        for grant in self.grants:
            template = _as_granted(templates[grant.role], grant)
            likeness = {
                None: grant.role,
                "IdenticalPodTemplates": template,
                "IdenticalWorkloadSchedulingRequirements": _requirements(template["spec"]),
            }[self.config.pod_set_merge_policy]
            role = first_roles.setdefault(msgspec.json.encode(likeness, order="sorted"), grant.role)
            first, count = pod_sets.get(role, (template, 0))
            pod_sets[role] = (first, count + grant.count)
        return pod_sets


def _as_granted(template: Manifest, grant: Grant) -> Manifest:
    """Return the template as its pods will be, with their flavors and with limits for the requests that they lack."""
    bare = bare_template(template)
    spec = bare["spec"]
    tolerations = spec.get("tolerations") or []
    more = [each for each in msgspec.to_builtins(grant.tolerations) if each not in tolerations]
    spec |= {
        "nodeSelector": {**(spec.get("nodeSelector") or {}), **grant.node_labels},
        "tolerations": [*tolerations, *more],
        "schedulingGates": [each for each in spec.get("schedulingGates") or () if each.get("name") != GATE],
        # A pod may have these, and a template may not.
        "ephemeralContainers": None,
        **{field: [_with_requests(each) for each in spec.get(field) or ()] for field in _CONTAINERS},
    }
    return {**bare, "spec": {field: value for field, value in spec.items() if value not in (None, [], {})}}


def _with_requests(container: Manifest) -> Manifest:
    resources = container.get("resources") or {}
    requests = {**(resources.get("limits") or {}), **(resources.get("requests") or {})}
    return {**container, "resources": {**resources, "requests": requests}}


def _requirements(spec: Manifest) -> object:
    requests = [[each["resources"]["requests"] for each in spec.get(field, ())] for field in _CONTAINERS]
    return requests, [spec.get(field) for field in _SCHEDULING_FIELDS]
