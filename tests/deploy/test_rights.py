"""The chart's RBAC, held against what the policy does."""

from itertools import product
from typing import get_args

import pytest

from moorage.adapters.tls.ca_bundle import OUR_API_SERVICE, plugin_api_services
from moorage.adapters.webhook.ca_bundle import ca_bundle_targets
from moorage.core.insight.questions import GROUP, AnyQuestion, AskEvents, AskWhatIf
from tests.support.helm import SYSTEMS, chosen_policy, one, rendered

BARE = {"webhook": {"enabled": False}, "api": {"enabled": False}}
FOR_USERS = ("moorage-submitter", "moorage-asker", "moorage-client")
REVIEWS = {("authentication.k8s.io", "tokenreviews", ""), ("authorization.k8s.io", "subjectaccessreviews", "")}


def rights(values):
    """Return each (namespace, group, resource, name, verb) that the chart grants. An empty one stands for any."""
    return {
        (role["metadata"].get("namespace", ""), *each)
        for role in rendered(values, "ops")
        if role["kind"] in ("ClusterRole", "Role") and role["metadata"]["name"] not in FOR_USERS
        for rule in role["rules"]
        for each in product(rule["apiGroups"], rule["resources"], rule.get("resourceNames", [""]), rule["verbs"])
    }


def allowing(verb, granted):
    return {each[1:4] for each in granted if each[4] == verb}


def subject(kind, name=""):
    return kind.api_version.rpartition("/")[0], kind.plural, name or kind.only.rpartition("/")[2]


def off(*plugins):
    return {"config": {"plugins": {name: {"enabled": False} for name in plugins}}}


@pytest.fixture(scope="module")
def plain():
    return rights({})


@pytest.mark.parametrize(
    "values",
    [
        {},
        *({mode: [system]} for mode, system in product(("serve", "delegate"), SYSTEMS)),
        {"serve": SYSTEMS} | BARE,
        {"serve": ["volcano"], "config": {"plugins": {"volcano": {"settings": {"configMap": "mine"}}}}},
        off("volumes", "jobs", "spark") | BARE,
    ],
    ids=lambda value: str(sorted(value) if isinstance(value, set) else value),
)
def test_it_may_watch_just_what_it_watches(values):
    policy, granted = chosen_policy(values), rights(values)
    called = {
        subject(each.kind, each.name)
        for each in (*ca_bundle_targets(policy), OUR_API_SERVICE, *plugin_api_services(policy.subresources))
        if "webhook" not in values
    }
    watched = {subject(kind) for kind in policy.kinds.values()} | called
    read_by_webhook = {("", "resourcequotas", "")} if called else set()
    assert (allowing("list", granted), allowing("watch", granted)) == (watched | read_by_webhook, watched)
    assert called <= allowing("patch", granted)
    assert {subject(each.kind) for each in policy.job_kinds.values()} <= allowing("get", granted)
    assert {subject(each.kind) for each in policy.job_kinds.values() if each.suspend} <= allowing("update", granted)
    # So a dialect that is off has no right of any kind.
    unwatched = {(group, resource.partition("/")[0], name) for _, group, resource, name, _ in granted} - watched
    written = {("", "events", ""), ("coordination.k8s.io", "leases", "")}
    written |= {("", "podtemplates", "")} if "kueue" in values.get("serve", ()) else set()
    assert unwatched == {*written, *read_by_webhook, *(REVIEWS if called else ())}


@pytest.mark.parametrize(
    ("values", "writes"),
    [
        ({"delegate": ["kai", "kueue", "yunikorn"]}, set()),
        ({"serve": ["yunikorn"]}, set()),
        ({"delegate": ["volcano"]}, {("podgroups", "create"), ("podgroups", "patch")}),
        ({"serve": ["volcano"]}, {("podgroups", "patch"), ("queues/status", "patch"), ("jobs", "update")}),
    ],
    ids=lambda value: str(sorted(value) if isinstance(value, set) else value),
)
def test_a_system_adds_only_its_own_writes(plain, values, writes):
    added = rights(values) - plain
    assert {(resource, verb) for _, _, resource, _, verb in added if verb not in ("get", "list", "watch")} == writes


def test_what_is_switched_off_takes_its_rights_along(plain):
    lost = plain - rights(off("gpus", "scale-down") | BARE)
    assert {(namespace, resource, verb) for namespace, _, resource, _, verb in lost} == {
        ("moorage-gpu-reservations", "pods", "create"),
        *product([""], ["clusterpolicies"], ("list", "watch")),
        ("", "nodes", "patch"),
        ("", "namespaces", "get"),
        ("", "resourcequotas", "list"),
        ("", "mutatingwebhookconfigurations", "patch"),
        *product([""], ["apiservices"], ("list", "patch", "watch")),
        *product([""], ("tokenreviews", "subjectaccessreviews"), ["create"]),
    }


def test_it_makes_pods_and_leases_only_in_their_namespaces(plain):
    made = {(namespace, resource) for namespace, _, resource, _, verb in plain if verb == "create"}
    assert {each for each in made if each[1] in ("pods", "leases")} == {
        ("moorage-gpu-reservations", "pods"),
        ("ops", "leases"),
    }


def test_a_plugin_can_be_given_more(plain):
    rule = {"apiGroups": ["example.com"], "resources": ["tariffs"], "verbs": ["list"]}
    assert rights({"rbac": {"extraRules": [rule]}}) ^ plain == {("", "example.com", "tariffs", "", "list")}


def test_every_user_may_put_each_question_and_do_nothing_else():
    rules = one(rendered(only=["rbac"]), "ClusterRole", "moorage-asker")["rules"]
    granted = {each for rule in rules for each in product(rule["apiGroups"], rule["resources"], rule["verbs"])}
    asked = {(GROUP, kind.resource, "create" if kind is AskWhatIf else "list") for kind in get_args(AnyQuestion)}
    assert granted == {*asked, (GROUP, AskEvents.resource, "watch")}
