"""Every hook has a use here that shows its effect, and a row in the manual.

A function named after a hook is its use. It must pass, and must fail once that hook is taken from its plugin.
"""

import asyncio
import inspect
import math
import re
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import msgspec
import pytest
from msgspec.structs import replace

from moorage.adapters.stores.sqlite import SqliteStore
from moorage.adapters.testing import JobBuilder, NodeBuilder, PodBuilder, QueueBuilder, simulate
from moorage.adapters.testing.scenario import policy_with
from moorage.core import api
from moorage.core.config import LogConfig
from moorage.core.control.log_writer import LogWriter
from moorage.core.control.state_store import Listeners, StateStore, Subscribers
from moorage.core.framework.hookspecs import Hooks
from moorage.core.registry import CONTRIBUTIONS
from moorage.core.state.cluster import ClusterState
from tests.support import kueue

HOOKS = {name: spec for name, spec in vars(Hooks).items() if hasattr(spec, "moorage_spec")}
MANUAL = (Path(__file__).parents[2] / "docs" / "plugin-api.md").read_text()

X, Y = (NodeBuilder(name).allocatable(cpu=1) for name in "xy")
P, Q = (PodBuilder(name).requests(cpu=1) for name in "pq")
HELD = api.Cause("Held", "by the plugin")


class Limit(msgspec.Struct):
    cpu: int


LIMIT = api.Kind("example.com/v1", "Limit", "limits", schema=Limit, namespaced=False)
NO_CPU = {"apiVersion": "example.com/v1", "kind": "Limit", "metadata": {"name": "default"}, "cpu": 0}


def moorage_about(plugin):
    switched_off = plugin(about=api.About(enabled=False), prechecks=[api.Precheck(lambda pod, view: HELD)])
    assert simulate(X, P, plugins=switched_off)["p"].node == "x"


def moorage_kinds(plugin):
    tell = api.Precheck(lambda pod, view: api.Cause("Seen", repr(view.get(LIMIT, "default").body)))
    assert simulate(X, P, NO_CPU, plugins=plugin(kinds=[LIMIT], prechecks=[tell]))["p"].message == "Limit(cpu=0)"


def moorage_devices(plugin):
    npu = api.DeviceType("example.com/npu", partitions=r"example\.com/npu-([0-9])c")
    node, queue = X.allocatable({"example.com/npu-3c": 4}), QueueBuilder("q").limit({"example.com/npu": 7})
    pods = PodBuilder("p").queue("q").requests({"example.com/npu-3c": 1}).replicas(3)
    job = JobBuilder("j").moorage_queue("q").parallelism(3).requests({"example.com/npu-3c": 1})
    result = simulate(node, queue, pods, plugins=plugin(devices=[npu]))
    assert result.nodes == {"p-0": "x", "p-1": "x", "p-2": None}
    assert result.queues["q"].allocated["example.com/npu"] == "6"
    assert simulate(node, queue, job, plugins=plugin(devices=[npu])).nodes == {"j-0": "x", "j-1": "x", "j-2": None}


def moorage_fields(plugin):
    tell = api.Precheck(lambda pod, view: api.Cause("Seen", pod.extra.get("spec.hostname", "")))
    plugins = plugin(fields=[api.Field(api.POD, "spec.hostname")], prechecks=[tell])
    assert simulate(X, P.merge({"spec": {"hostname": "h"}}), plugins=plugins)["p"].message == "h"


def moorage_slices(plugin):
    binds = api.StateSlice("binds", type=int, initial=0, reduce=lambda n, record: n + (type(record.event) is api.Bind))
    only_one = api.Precheck(lambda pod, view: HELD if view.slice(binds) else None, uses=(binds,))
    assert simulate(X, Y, P, Q, plugins=plugin(slices=[binds], prechecks=[only_one])).nodes == {"p": "x", "q": None}


def moorage_groupers(plugin):
    together = api.Grouper(lambda pod: api.Membership(kind="pair", name="both", minimum=2))
    assert simulate(X, P, Q, plugins=plugin(groupers=[together])).nodes == {"p": None, "q": None}


def moorage_annotators(plugin):
    brief = api.Annotator(lambda pod, membership: replace(membership, time_limit=7))
    assert [each.time for each in simulate(X, P, plugins=plugin(annotators=[brief])).evictions] == [7]


def moorage_jobs(plugin):
    def read(job):
        return api.JobSpec(roles=[api.RoleSpec(name="twin", template=job["spec"], count=2)])

    kind = api.JobKind(api.Kind("example.com/v1", "Twins", "twins"), read)
    twins = {"apiVersion": "example.com/v1", "kind": "Twins", "metadata": {"name": "t"}, "spec": P.build()}
    assert simulate(X, Y, twins, plugins=plugin(jobs=[kind])).nodes == {"t-twin-0": "x", "t-twin-1": "y"}


def moorage_translators(plugin):
    hold = api.Translator(lambda job, terms, lookup: replace(terms, obstacle=HELD))
    job = JobBuilder("j").moorage_queue("default")
    assert simulate(X, job, plugins=plugin(translators=[hold]))["j-0"].reason == "Held"


def moorage_tenants(plugin):
    source = api.TenantSource(kind=LIMIT, read=lambda found: api.Tenant(), half_life=60, interval=60, entry_penalty=0.5)
    named = api.Translator(lambda job, terms, lookup: replace(terms, tenant="default"))
    tell = api.Precheck(
        lambda pod, view: api.Cause("Seen", repr(view.past_usage("default").average)) if pod.name == "p" else None
    )
    plugins = plugin(kinds=[LIMIT], tenants=[source], translators=[named], prechecks=[tell])
    cluster = [X, NO_CPU, kueue.flavor(), kueue.queue("q", 1), kueue.job("j", 1)]
    assert simulate(cluster, P.arrives(1), plugins=plugins)["p"].message == "{'cpu': 0.5}"


def moorage_systems(plugin):
    def read(pod, jobs, lookup):
        return api.Reading(queue="theirs")

    system = api.System(name="other", namespace="other", labels=({"app": "other"},), scheduler="other", read=read)
    pod = simulate(X, QueueBuilder("theirs"), P.scheduler("other"), plugins=plugin(systems=[system]))["p"]
    assert (pod.node, pod.queue) == ("x", "theirs")


def moorage_orders(plugin):
    backwards = api.Order(lambda workload: -ord(workload.name))
    assert simulate(X, P, Q, plugins=plugin(orders=[backwards])).nodes == {"p": None, "q": "x"}


def moorage_queues(plugin):
    source = api.QueueSource(LIMIT, lambda it: [api.Queue(name=it.name, limit={(api.CLUSTER, "cpu"): it.body.cpu})])
    assert simulate(X, P, NO_CPU, plugins=plugin(kinds=[LIMIT], queues=[source]))["p"].reason == "OverLimit"


def moorage_sharing(plugin):
    backwards = api.Sharing(
        name="Backwards",
        divide=lambda account, total, wants, view: [api.Share(0, 0, want) for _, want in wants],
        order=lambda queue, view: (-ord(queue.spec.name[0]),),
        claim=lambda queue, usage, asking: api.Claim.FAIR,
    )
    objects = [X, QueueBuilder("a"), QueueBuilder("b"), P.queue("a"), Q.queue("b")]
    result = simulate(objects, plugins=plugin(sharing=[backwards]), config={"order": ["mine"]})
    assert result.nodes == {"p": None, "q": "x"}


def moorage_voters(plugin):
    assert simulate(X, P, plugins=plugin(voters=[api.Voter(lambda applicant, view: HELD)]))["p"].reason == "Held"


def moorage_prechecks(plugin):
    assert simulate(X, P, plugins=plugin(prechecks=[api.Precheck(lambda pod, view: HELD)]))["p"].reason == "Held"


def moorage_filters(plugin):
    not_x = api.Filter(lambda pod, info, view: api.Refusal("node(s) were x") if info.node.name == "x" else None)
    assert simulate(X, Y, P, plugins=plugin(filters=[not_x]))["p"].node == "y"


def moorage_scorers(plugin):
    likes_y = api.Scorer(lambda pod, info, view: api.MAX_SCORE * (info.node.name == "y"))
    assert simulate(X, Y, P, plugins=plugin(scorers=[likes_y]))["p"].node == "y"


SLOT = f"{api.ALLOTTED}slot"
SLOTTING = api.Allotter(lambda pod, nodes, view: {SLOT: f"{pod.name}'s"})


def moorage_allotters(plugin):
    def check(pod, info, view):
        return next((api.Refusal(f"had {dict(other.allotted).get(SLOT)} slot") for other in info.pods), None)

    plugins = plugin(allotters=[SLOTTING], filters=[api.Filter(check)])
    assert "had p's slot" in simulate(X, PodBuilder("p"), PodBuilder("q"), plugins=plugins)["q"].message


def moorage_preparers(plugin):
    prepared = []

    def prepare(pod, site):
        prepared.append((site.node(pod.node).name, dict(pod.allotted)[SLOT]))
        return api.Progress()

    preparer = api.Preparer(prepare, when=lambda pod: pod.name == "q", seconds=1)
    simulate(X, Y, P, Q, plugins=plugin(allotters=[SLOTTING], preparers=[preparer]))
    assert prepared == [("y", "q's")]


def moorage_tactics(plugin):
    never = api.Preemption(name="Never", within=False, across=False, cost=lambda victim: ())
    result = simulate(X, P, Q.priority(1).arrives(1), plugins=plugin(tactics=[never]), config={"order": ["mine"]})
    assert result.nodes == {"p": "x", "q": None}


def moorage_shields(plugin):
    for_ever = api.Shield(lambda victim, view: math.inf)
    assert simulate(X, P, Q.priority(1).arrives(1), plugins=plugin(shields=[for_ever])).nodes == {"p": "x", "q": None}


def moorage_projectors(plugin):
    def project(view):
        for found in view.objects(LIMIT):
            yield api.Patch(kind=LIMIT, name=found.name, uid=found.uid, body={"pods": len(view.pods())}, status=True)

    result = simulate(X, P, NO_CPU, plugins=plugin(kinds=[LIMIT], projectors=[api.Projector(project)]))
    assert [patch.body for patch in result.patches] == [{"pods": 1}]


def moorage_webhooks(plugin):
    def pin(submission):
        api.set_path(submission.manifest, ("spec", "nodeSelector"), {"kubernetes.io/hostname": "y"})

    mutator = api.Mutator(pin, label="example.com/pinned", pods=True)
    assert simulate(X, Y, P.label("example.com/pinned", "yes"), plugins=plugin(webhooks=[mutator]))["p"].node == "y"


def moorage_subscribers(plugin):
    heard, event = [], api.Deferred("w", 1)
    policy = policy_with(plugins=plugin(subscribers=[api.Subscriber(heard.append)]))

    async def record(store):
        listeners = Listeners(None, Subscribers(policy))
        state_store = StateStore(ClusterState(), policy, LogWriter(store, policy), time.time, listeners)
        state_store.record(event)
        state_store.close()
        await state_store.run()

    with TemporaryDirectory() as directory, SqliteStore.for_writing(Path(directory), LogConfig()) as store:
        asyncio.run(record(store))
    assert [record.event for record in heard] == [event]


def plugin_without(missing):
    def plugin(**contributions):
        given = {f"moorage_{hook}": items for hook, items in contributions.items() if f"moorage_{hook}" != missing}
        hooks = {hook: api.hookimpl(lambda items=items: items) for hook, items in given.items()}
        return {"mine": SimpleNamespace(**hooks)}

    return plugin


def require_test(hook, uses):
    assert hook in uses, f"{hook} has no use in {Path(__file__).name}"
    uses[hook](plugin_without(None))
    try:
        uses[hook](plugin_without(hook))
    except (AssertionError, ValueError):
        # The simulator raises the second for an object whose kind nobody watches.
        return
    raise AssertionError(f"the use of {hook} passes without it")


def rows(manual):
    found = re.findall(r"^\| `(moorage_\w+)` \|(.*)\|(.*)\|$", manual, re.MULTILINE)
    return {hook: (set(re.findall(r"`(\w+)`", gives)), purpose.strip()) for hook, gives, purpose in found}


def require_doc(hook, spec, manual):
    assert spec.__doc__, f"{hook} has no docstring"
    gives, purpose = rows(manual).get(hook, (set(), ""))
    assert purpose, f"{hook} is not described in the table of hooks"
    assert gives == given_by(spec), f"the table of hooks is wrong about what {hook} gives"


def given_by(spec):
    return set(re.findall(r"moorage[\w.]*\.(\w+)", str(inspect.signature(spec).return_annotation)))


@pytest.mark.parametrize("hook", HOOKS)
def test_each_hook_is_tested(hook):
    require_test(hook, globals())


@pytest.mark.parametrize("hook", HOOKS)
def test_each_hook_is_documented(hook):
    require_doc(hook, HOOKS[hook], MANUAL)


def test_the_manual_and_the_registry_know_just_these_hooks_and_what_they_give():
    assert rows(MANUAL).keys() == HOOKS.keys()
    accepted = {f"moorage_{hook}": {each.__name__ for each in types} for hook, types in CONTRIBUTIONS.items()}
    assert accepted | {"moorage_about": {"About"}} == {hook: given_by(spec) for hook, spec in HOOKS.items()}
    assert set().union(*accepted.values()) <= set(api.__all__)


def test_every_method_of_the_view_is_documented():
    names = [name for owner in (api.View, api.Nodes, api.QueueInfo) for name in vars(owner) if name[0] != "_"]
    assert [name for name in names if not re.search(rf"[`.]{name}[`(]", MANUAL)] == []


@pytest.mark.parametrize(
    ("uses", "message"),
    [({}, "has no use"), ({"moorage_scorers": moorage_filters}, "passes without it")],
    ids=["none", "one that does not need it"],
)
def test_a_hook_without_a_test_is_caught(uses, message):
    with pytest.raises(AssertionError, match=message):
        require_test("moorage_scorers", uses)


@pytest.mark.parametrize(
    ("spec", "row", "message"),
    [
        (lambda self: None, "| `moorage_orders` | `Order`s | order |", "has no docstring"),
        (Hooks.moorage_orders, "There is also `moorage_orders`.", "is not described"),
        (Hooks.moorage_orders, "| `moorage_orders` | `Order`s | |", "is not described"),
        (Hooks.moorage_orders, "| `moorage_orders` | `Voter`s | order |", "is wrong about"),
    ],
    ids=["no docstring", "only a mention", "an empty row", "a wrong row"],
)
def test_a_hook_without_a_doc_is_caught(spec, row, message):
    with pytest.raises(AssertionError, match=message):
        require_doc("moorage_orders", spec, row)


@pytest.mark.parametrize("order", ["FIFO", "StrictFIFO"])
def test_a_plugin_that_has_another_reason_each_time_holds_up_nobody_else(order):
    reasons = (api.Cause(f"Reason{number}", "") for number in range(1000))
    fickle = api.Precheck(lambda pod, view: next(reasons), when=lambda pod: pod.name == "p")
    plugins = {"fickle": SimpleNamespace(moorage_prechecks=api.hookimpl(lambda: [fickle]))}
    result = simulate(X, QueueBuilder("line").spec(order=order), P.queue("line"), Q.queue("line"), plugins=plugins)
    assert result.nodes == {"p": None, "q": "x"}
