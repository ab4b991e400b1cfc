"""The MutatingWebhookConfiguration that a policy needs.

An outage stops whatever it matches, so it matches as little as it can: what we might change or refuse.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from moorage.adapters.webhook import cel, identities, pod_mutation, updates, warning
from moorage.adapters.webhook.address import (
    CONFIGURATION_NAME,
    DELEGATE_PATH,
    IDENTIFY_PATH,
    MUTATE_PATH,
    OUTFIT_PATH,
    WARN_PATH,
    Address,
    Service,
    client_config,
)
from moorage.core.model.objects import POD, Kind
from moorage.core.notices import queue_labels
from moorage.core.policy import Policy
from moorage.core.webhooks.submission import labels_of_parts, mutators, passes_labels_on

_TIMEOUT_SECONDS, _WARNING_TIMEOUT_SECONDS = 10, 2


def configuration(policy: Policy, address: Address) -> dict[str, Any]:
    home = [address.namespace] if isinstance(address, Service) else []
    exempt = _expression("kubernetes.io/metadata.name", "NotIn", {"kube-system", Service().namespace, *home})
    return {
        "apiVersion": "admissionregistration.k8s.io/v1",
        "kind": "MutatingWebhookConfiguration",
        "metadata": {"name": CONFIGURATION_NAME},
        "webhooks": [_webhook(hook, address, exempt) for hook in _hooks(policy)],
    }


def names(policy: Policy) -> set[str]:
    """Each is the end of its webhook's path."""
    return {hook.name for hook in _hooks(policy)}


class _Hook(NamedTuple):
    name: str
    path: str
    rules: list[dict[str, Any]]
    # CEL, by name. All must hold.
    conditions: Mapping[str, str]
    of_object: Sequence[Any] = ()
    of_namespace: Sequence[Any] = ()


def _hooks(policy: Policy) -> list[_Hook]:
    """They are called in this order, so an identity is given to what a mutator has just sent to its scheduler."""
    hooks = [*_for_submissions(policy), *_for_updates(policy), *_for_delegates(policy), *_for_identities(policy)]
    return [*_for_warnings(policy), *hooks, *_for_outfitters(policy)]


def _webhook(hook: _Hook, address: Address, exempt: dict[str, Any]) -> dict[str, Any]:
    # An exempt namespace, or a later webhook, would be a way to forge an identity or a device.
    guards = hook.path in (IDENTIFY_PATH, OUTFIT_PATH)
    return {
        "name": hook.name,
        "clientConfig": client_config(address, f"{hook.path}/{hook.name}"),
        "rules": hook.rules,
        # A job that is sent in another version of its kind is converted for us.
        "matchPolicy": "Equivalent",
        "namespaceSelector": {"matchExpressions": [] if guards else [exempt, *hook.of_namespace]},
        "objectSelector": {"matchExpressions": list(hook.of_object)},
        "matchConditions": [{"name": name, "expression": each} for name, each in hook.conditions.items()],
        "failurePolicy": "Ignore" if hook.path == WARN_PATH else "Fail",
        "reinvocationPolicy": "IfNeeded" if guards or hook.path == DELEGATE_PATH else "Never",
        "sideEffects": "None",
        "timeoutSeconds": _WARNING_TIMEOUT_SECONDS if hook.path == WARN_PATH else _TIMEOUT_SECONDS,
        "admissionReviewVersions": ["v1"],
    }


def _for_submissions(policy: Policy) -> Iterator[_Hook]:
    for what, kinds in (("jobs", [kind.kind for kind in policy.job_kinds.values()]), ("pods", [POD])):
        pods = what == "pods"
        parts = [_expression(label, "DoesNotExist") for label in labels_of_parts(policy) if pods]
        for label, of_object, of_namespace in _selections(policy, pods=pods) if kinds else ():
            conditions = cel.is_nobodys_part(policy, pods=pods)
            if pods and of_namespace:
                conditions["names-our-scheduler"] = cel.names_scheduler(policy.record.scheduler_names)
            name, rules = _name(label, f"namespace-{what}" if of_namespace else what), _rules(kinds, "CREATE")
            yield _Hook(name, MUTATE_PATH, rules, conditions, [*of_object, *parts], of_namespace)


def _for_updates(policy: Policy) -> Iterator[_Hook]:
    """A selector matches the old object as well as the new, so no webhook can leave an update to another."""
    kinds = [kind for kind in policy.job_kinds.values() if passes_labels_on(kind)]
    rules = _rules((kind.kind for kind in kinds), "UPDATE")
    for label, _, of_namespace in _selections(policy, pods=False) if kinds else ():
        own = "" if of_namespace else label
        copied = sorted({key for each in mutators(policy) if own and each.label == own for key in each.passes_on})
        conditions = cel.is_nobodys_part(policy, pods=False) | updates.would_pass_on(kinds, own, copied)
        name = _name(label, "updates" if own else "namespace-updates")
        yield _Hook(name, MUTATE_PATH, rules, conditions, [_expression(own, "Exists")] if own else [], of_namespace)


def _for_delegates(policy: Policy) -> Iterator[_Hook]:
    for scheduler, delegate in policy.delegates.items():
        conditions = {
            "names-the-scheduler": cel.may_come_to_name([scheduler], policy),
            "belongs-to-a-job": cel.belongs_to_a_job(policy),
            "is-not-prepared": " || ".join(f"{cel.at('object', path, '')} == ''" for path in delegate.prepared),
        }
        yield _Hook(_name(scheduler, "delegate"), DELEGATE_PATH, _rules([POD], "CREATE"), conditions)


def _for_identities(policy: Policy) -> Iterator[_Hook]:
    rules = _for_annotations_of(identities.TEMPLATES)
    for each in identities.identities(policy):
        yield _Hook(each.webhook, IDENTIFY_PATH, rules, identities.conditions(each, policy))


def _for_outfitters(policy: Policy) -> Iterator[_Hook]:
    if pod_mutation.outfitters(policy):
        conditions = {"asks-or-could-forge": pod_mutation.condition(policy)}
        yield _Hook(_name("pods", "outfit"), OUTFIT_PATH, _for_annotations_of([POD]), conditions)


def _for_warnings(policy: Policy) -> Iterator[_Hook]:
    """These match any kind that has a queue label. They change nothing, and so let it pass in an outage."""
    anything = {"apiGroups": ["*"], "apiVersions": ["*"], "resources": ["*"]}
    rules = [{"operations": ["CREATE"], **anything, "scope": "Namespaced"}]
    for label in queue_labels(policy):
        yield _Hook(_name(label, "warn"), WARN_PATH, rules, warning.conditions(policy), [_expression(label, "Exists")])


def _for_annotations_of(kinds: Iterable[Kind[Any]]) -> list[dict[str, Any]]:
    """A write to a pod's status can change its annotations too."""
    status = [rule | {"resources": ["pods/status"]} for rule in _rules([POD], "UPDATE")]
    return _rules(kinds, "CREATE", "UPDATE") + status


def _name(subject: str, purpose: str) -> str:
    return f"{re.sub('[^a-z0-9]+', '-', subject.lower())[-50:].strip('-')}.{purpose}.moorage.dev"


def _selections(policy: Policy, *, pods: bool) -> Iterator[tuple[str, list[Any], list[Any]]]:
    """Yield each label, with what it asks of the object and of its namespace.

    Selectors have no "or", so each label needs a webhook. One call asks every mutator, so a webhook leaves out the
    objects that an earlier one's label matches.
    """
    asked = [each for each in mutators(policy) if each.pods or not pods]
    taken: list[Any] = []
    for label in dict.fromkeys(each.label for each in asked if each.label):
        yield label, [_expression(label, "Exists"), *taken], []
        taken.append(_expression(label, "DoesNotExist"))
    opt_outs: dict[str, set[str | None]] = defaultdict(set)
    for each in (each for each in asked if not each.label):
        opt_outs[each.namespace_label].add(each.opt_out)
    for label, (opt_out, *others) in opt_outs.items():
        spared = [] if opt_out is None or others else [_expression(label, "NotIn", [opt_out])]
        yield label, taken, [_expression(label, "Exists"), *spared]


def _expression(key: str, operator: str, values: Iterable[str] = ()) -> dict[str, Any]:
    return {"key": key, "operator": operator} | ({"values": sorted(values)} if values else {})


def _rules(kinds: Iterable[Kind[Any]], *operations: str) -> list[dict[str, Any]]:
    plurals: dict[str, list[str]] = defaultdict(list)
    for kind in kinds:
        for api_version in kind.api_versions:
            plurals[api_version].append(kind.plural)
    return [
        {
            "operations": list(operations),
            "apiGroups": [api_version.rpartition("/")[0]],
            "apiVersions": [api_version.rpartition("/")[2]],
            "resources": sorted(resources),
            "scope": "Namespaced",
        }
        for api_version, resources in sorted(plurals.items())
    ]
