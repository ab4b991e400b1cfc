"""Builds the MutatingWebhookConfiguration that a policy needs.

While Moorage is down, the API server refuses whatever a webhook matches. So each matches as little as it can: only what
we might change or refuse. One that must match more is skipped in an outage, unless a setting asks otherwise.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from moorage.adapters.webhook import cel, guards, identities, pod_mutation, updates, users, warning
from moorage.adapters.webhook.address import (
    CONFIGURATION_NAME,
    DELEGATE_PATH,
    FAIL_OPEN,
    GRACE_PATH,
    IDENTIFY_PATH,
    MUTATE_PATH,
    NODE_NAME_PATH,
    OPTIONAL_PATH,
    OUTFIT_PATH,
    PRIORITY_PATH,
    USER_PATH,
    WARN_PATH,
    Address,
    Service,
    client_config,
)
from moorage.core.model.objects import POD, Kind
from moorage.core.model.pod import KUBE_SCHEDULER
from moorage.core.model.workload import QUEUE_LABEL
from moorage.core.notices import queue_labels
from moorage.core.policy import Policy
from moorage.core.webhooks.submission import labels_of_parts, mutators, passes_labels_on, submitted_kinds

_TIMEOUT_SECONDS, _WARNING_TIMEOUT_SECONDS = 10, 2


def configuration(policy: Policy, address: Address) -> dict[str, Any]:
    """Return the manifest."""
    home = [address.namespace] if isinstance(address, Service) else []
    exempt = _expression("kubernetes.io/metadata.name", "NotIn", {"kube-system", Service().namespace, *home})
    return {
        "apiVersion": "admissionregistration.k8s.io/v1",
        "kind": "MutatingWebhookConfiguration",
        "metadata": {"name": CONFIGURATION_NAME},
        "webhooks": [_webhook(hook, address, exempt) for hook in _hooks(policy)],
    }


def names(policy: Policy) -> set[str]:
    """Return the names of the policy's webhooks. Each is also the last segment of its webhook's path."""
    return {hook.name for hook in _hooks(policy)}


class _Hook(NamedTuple):
    """One webhook: its rules, its CEL matchConditions by name, and the expressions of its two label selectors."""

    name: str
    path: str
    rules: list[dict[str, Any]]
    conditions: Mapping[str, str]
    object_selector: Sequence[Any] = ()
    namespace_selector: Sequence[Any] = ()


def _hooks(policy: Policy) -> list[_Hook]:
    """List the webhooks in the order of their calls. Identities come after the mutators that set a pod's scheduler."""
    makers = (
        _for_warnings,
        _for_submissions,
        _for_namespaces,
        _for_annotated_pods,
        _for_updates,
        _for_delegates,
        _for_identities,
        _for_users,
        _for_outfitters,
        _for_guards,
    )
    return [hook for make in makers for hook in make(policy)]


def _webhook(hook: _Hook, address: Address, exempt: dict[str, Any]) -> dict[str, Any]:
    # These guard a user's rights or a pod's devices, which an exempt namespace or a later webhook could forge.
    is_guard = hook.path in (IDENTIFY_PATH, OUTFIT_PATH)
    return {
        "name": hook.name,
        "clientConfig": client_config(address, f"{hook.path}/{hook.name}"),
        "rules": hook.rules,
        # A job that is sent in another version of its kind is converted for us.
        "matchPolicy": "Equivalent",
        "namespaceSelector": {"matchExpressions": [] if is_guard else [exempt, *hook.namespace_selector]},
        "objectSelector": {"matchExpressions": list(hook.object_selector)},
        "matchConditions": [{"name": name, "expression": each} for name, each in hook.conditions.items()],
        "failurePolicy": "Ignore" if hook.path in FAIL_OPEN or hook.name == users.NAMER else "Fail",
        "reinvocationPolicy": "IfNeeded" if is_guard or hook.path in (DELEGATE_PATH, USER_PATH) else "Never",
        "sideEffects": "None",
        "timeoutSeconds": _WARNING_TIMEOUT_SECONDS if hook.path == WARN_PATH else _TIMEOUT_SECONDS,
        "admissionReviewVersions": ["v1"],
    }


def _for_submissions(policy: Policy) -> Iterator[_Hook]:
    """Yield the webhooks for new jobs and pods."""
    for what, kinds in (("jobs", submitted_kinds(policy)), ("pods", [POD])):
        if not kinds:
            continue
        pods = what == "pods"
        parts = [_expression(label, "DoesNotExist") for label in labels_of_parts(policy) if pods]
        for label, object_selector, namespace_selector in _selections(policy, pods=pods):
            conditions = cel.is_nobodys_part(policy, pods=pods)
            if pods and namespace_selector:
                unnamed = f"{cel.names_scheduler(['', KUBE_SCHEDULER])} && ({cel.asks_for_a_device()})"
                conditions["is-governed"] = f"{cel.names_scheduler(policy.record.scheduler_names)} || ({unnamed})"
            elif pods and label == QUEUE_LABEL:
                conditions["names-no-scheduler"] = cel.names_scheduler(["", KUBE_SCHEDULER])
            name, rules = _name(label, f"namespace-{what}" if namespace_selector else what), _rules(kinds, "CREATE")
            yield _Hook(name, MUTATE_PATH, rules, conditions, [*object_selector, *parts], namespace_selector)


def _for_namespaces(policy: Policy) -> Iterator[_Hook]:
    """Yield the webhooks of the mutators that are sent whatever is created in some namespaces."""
    taken = [_expression(label, "DoesNotExist") for label in queue_labels(policy)]
    jobs = submitted_kinds(policy)
    for each in mutators(policy):
        if each.namespaces is None:
            continue
        selector = [_expression(rule.key, rule.operator, rule.values) for rule in each.namespaces.requirements]
        for what, kinds in (("jobs", jobs), ("pods", [POD] if each.pods else [])):
            parts = [_expression(label, "DoesNotExist") for label in labels_of_parts(policy) if what == "pods"]
            if kinds:
                conditions, rules = cel.is_nobodys_part(policy, pods=what == "pods"), _rules(kinds, "CREATE")
                path = OPTIONAL_PATH if each.optional else MUTATE_PATH
                yield _Hook(_name(each.name, what), path, rules, conditions, [*taken, *parts], selector)


def _for_annotated_pods(policy: Policy) -> Iterator[_Hook]:
    taken = [_expression(label, "DoesNotExist") for label in (*queue_labels(policy), *labels_of_parts(policy))]
    for each in (each for each in mutators(policy) if each.annotation):
        annotated = {"is-annotated": f"{cel.at('object', ('metadata', 'annotations', each.annotation), '')} != ''"}
        conditions = cel.is_nobodys_part(policy, pods=True) | annotated
        yield _Hook(_name(each.name, "pods"), MUTATE_PATH, _rules([POD], "CREATE"), conditions, taken)


def _for_updates(policy: Policy) -> Iterator[_Hook]:
    """Yield the webhooks for updates of jobs that pass labels on to their templates.

    A selector matches the old object as well as the new, so unlike on creation, none excludes another's label.
    """
    kinds = [kind for kind in policy.job_kinds.values() if passes_labels_on(kind)]
    if not kinds:
        return
    rules = _rules((kind.kind for kind in kinds), "UPDATE")
    for label, _, namespace_selector in _selections(policy, pods=False):
        own = "" if namespace_selector else label
        copied = sorted({key for each in mutators(policy) if own and each.label == own for key in each.passes_on})
        conditions = cel.is_nobodys_part(policy, pods=False) | updates.would_pass_on(kinds, own, copied)
        name = _name(label, "updates" if own else "namespace-updates")
        object_selector = [_expression(own, "Exists")] if own else []
        yield _Hook(name, MUTATE_PATH, rules, conditions, object_selector, namespace_selector)


def _for_delegates(policy: Policy) -> Iterator[_Hook]:
    """Yield the webhooks that prepare pods for a scheduler of `--delegate`."""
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


def _for_users(policy: Policy) -> Iterator[_Hook]:
    if queue_labels(policy):
        rules = _rules(users.kinds(policy), "CREATE", "UPDATE")
        yield from (_Hook(name, USER_PATH, rules, each) for name, each in users.conditions(policy).items())


def _for_outfitters(policy: Policy) -> Iterator[_Hook]:
    if pod_mutation.outfitters(policy):
        conditions = {"asks-or-could-forge": pod_mutation.condition(policy)}
        yield _Hook(_name("pods", "outfit"), OUTFIT_PATH, _for_annotations_of([POD]), conditions)


def _for_guards(policy: Policy) -> Iterator[_Hook]:
    if QUEUE_LABEL not in queue_labels(policy):
        return
    new_pods = _rules([POD], "CREATE")
    yield _Hook(guards.NODE_NAME, NODE_NAME_PATH, new_pods, {"names-its-node": guards.node_name_condition(policy)})
    rules = [*_rules([POD], "CREATE", "DELETE"), *(rule | {"resources": ["pods/eviction"]} for rule in new_pods)]
    yield _Hook(guards.GRACE, GRACE_PATH, rules, {"asks-for-long-grace": guards.grace_condition(policy)})
    if rules := _rules((kind.kind for kind in policy.job_kinds.values()), "CREATE", "UPDATE"):
        yield _Hook(guards.PRIORITY, PRIORITY_PATH, rules, {"gets-a-priority-class": guards.priority_condition()})


def _for_warnings(policy: Policy) -> Iterator[_Hook]:
    """Yield the webhooks for any kind with a queue label. They change nothing, so they fail open."""
    anything = {"apiGroups": ["*"], "apiVersions": ["*"], "resources": ["*"]}
    rules = [{"operations": ["CREATE"], **anything, "scope": "Namespaced"}]
    for label in queue_labels(policy):
        yield _Hook(_name(label, "warn"), WARN_PATH, rules, warning.conditions(policy), [_expression(label, "Exists")])


def _for_annotations_of(kinds: Iterable[Kind[Any]]) -> list[dict[str, Any]]:
    """Return rules for every write that can change annotations, which includes one to a pod's status."""
    status = [rule | {"resources": ["pods/status"]} for rule in _rules([POD], "UPDATE")]
    return _rules(kinds, "CREATE", "UPDATE") + status


def _name(subject: str, purpose: str) -> str:
    return f"{re.sub('[^a-z0-9]+', '-', subject.lower())[-50:].strip('-')}.{purpose}.moorage.dev"


def _selections(policy: Policy, *, pods: bool) -> Iterator[tuple[str, list[Any], list[Any]]]:
    """Yield each mutator's label, with the object selector and the namespace selector for it.

    Selectors have no "or", so each label needs a webhook. One call runs every mutator, so a webhook leaves out the
    objects that an earlier one's label matches. Not so for our queue label on pods, whose webhook takes only some.
    """
    asked = [each for each in mutators(policy) if each.pods or not pods]
    taken: list[Any] = []
    for label in dict.fromkeys(each.label for each in asked if each.label):
        yield label, [_expression(label, "Exists"), *taken], []
        if not (pods and label == QUEUE_LABEL):
            taken.append(_expression(label, "DoesNotExist"))
    opt_outs: dict[str, set[str | None]] = defaultdict(set)
    for each in asked:
        if each.namespace_label and not each.label:
            opt_outs[each.namespace_label].add(each.opt_out)
    for label, (opt_out, *others) in opt_outs.items():
        opted_out = [] if opt_out is None or others else [_expression(label, "NotIn", [opt_out])]
        yield label, taken, [_expression(label, "Exists"), *opted_out]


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
