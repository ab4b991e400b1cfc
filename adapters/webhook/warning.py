"""Warns whoever creates an object that has a queue label and is of a kind or version that is not read as a job."""

import json
import logging
from typing import Any

from moorage.adapters.webhook import cel
from moorage.core.notices import operator_api_groups, warning_for_job
from moorage.core.paths import get_path
from moorage.core.policy import Policy

log = logging.getLogger(__name__)


def warnings_on(manifest: dict[str, Any], policy: Policy) -> list[str]:
    """Return the warnings for the submitter, and log them."""
    labels = get_path(manifest, ("metadata", "labels"))
    keys = labels if isinstance(labels, dict) else ()
    remark = warning_for_job(manifest["apiVersion"], manifest["kind"], keys, policy)
    if not remark:
        return []
    metadata = manifest["metadata"]
    key = f"{metadata['namespace']}/{metadata.get('name') or metadata.get('generateName', '')}"
    log.warning("a kind or version is not read", extra={"kind": manifest["kind"], "key": key, "detail": remark})
    return [remark]


def conditions(policy: Policy) -> dict[str, str]:
    """Return the matchConditions. Owned objects are skipped: an operator made them, and reads no warning."""
    kinds = (each.kind for each in policy.job_kinds.values())
    read = sorted(f"{version}/{kind.name}" for kind in kinds for version in kind.api_versions)
    group, operators = "request.kind.group", json.dumps(operator_api_groups(policy))
    return {
        "is-of-a-crd": f"{group}.contains('.') && (!{group}.endsWith('.k8s.io') || {group} in {operators})",
        "is-not-read-as-a-job": f"!(object.apiVersion + '/' + object.kind in {json.dumps(read)})",
        "has-no-owner": f"size({cel.at('object', ('metadata', 'ownerReferences'), [])}) == 0",
    }
