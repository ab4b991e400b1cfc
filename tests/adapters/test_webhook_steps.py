"""Updates, identities and the reading of owners, without a cluster."""

import asyncio
import copy
from types import SimpleNamespace

import pytest

from moorage.adapters.kubernetes.client import ApiError
from moorage.adapters.testing import PodBuilder
from moorage.adapters.testing.scenario import policy_with
from moorage.adapters.webhook.identities import stamp
from moorage.adapters.webhook.lookups import Owners
from moorage.adapters.webhook.reviews import UnreadableError, User
from moorage.core.api import JobKind, JobSpec, Kind, Mutator, get_path, hookimpl, set_path
from moorage.core.webhooks.submission import resubmit, submit
from tests.support.webhook import job, service

QUEUE, INFO = "moorage.dev/queue", "yunikorn.apache.org/user.info"
JOB, SOLVER = Kind("batch/v1", "Job", "jobs"), Kind("example.com/v1", "Solver", "solvers")


@pytest.mark.parametrize(("own", "expected"), [(None, "second"), ("its-own", "its-own")])
def test_only_a_copy_of_the_queue_label_follows_an_update(own, expected):
    policy, namespace = policy_with(), {"moorage.dev/require-queue": "true"}
    former, label = service("Deployment", "d", {QUEUE: "first"}), ("spec", "template", "metadata", "labels", QUEUE)
    set_path(former, label, own)
    submit(former, namespace, policy)
    updated = copy.deepcopy(former)
    updated["metadata"]["labels"][QUEUE] = "second"
    resubmit(updated, former, namespace, policy)
    assert get_path(updated, label) == expected


def test_no_mutator_suspends_on_an_update():
    @hookimpl
    def moorage_jobs():
        return [JobKind(SOLVER, lambda _: JobSpec(), apart=True, suspend=("spec", "paused"))]

    @hookimpl
    def moorage_webhooks():
        return [Mutator(lambda submission: submission.manifest["spec"].update(paused=True, seen=True), label="a")]

    plugin = SimpleNamespace(moorage_jobs=moorage_jobs, moorage_webhooks=moorage_webhooks)
    solver = {**job("s", {"a": "b"}), "apiVersion": SOLVER.api_version, "kind": SOLVER.name, "spec": {}}
    resubmit(solver, copy.deepcopy(solver), {}, policy_with(plugins={"solver": plugin}))
    assert solver["spec"] == {"seen": True}


@pytest.mark.parametrize(
    ("name", "kept"), [("system:kube-controller-manager", True), ("system:kube-controller-manager2", False)]
)
def test_only_a_whole_name_is_trusted(name, kept):
    pod = PodBuilder("p").scheduler("yunikorn").annotation(INFO, "given").build()
    stamp(pod, None, User(name), policy_with())
    assert pod["metadata"]["annotations"][INFO] == ("given" if kept else f'{{"user":"{name}","groups":[]}}')


@pytest.mark.parametrize("place", [(), ("spec", "template")])
def test_a_claim_is_replaced_whatever_the_scheduler_since_a_later_webhook_may_change_that(place):
    manifest = service("Deployment", "d") if place else PodBuilder("p").build()
    path = (*place, "metadata", "annotations", INFO)
    set_path(manifest, (*place, "spec", "schedulerName"), "default-scheduler")
    stamp(manifest, None, User("ann"), policy_with())
    assert get_path(manifest, path) is None
    set_path(manifest, path, '{"user":"boss"}')
    stamp(manifest, None, User("ann"), policy_with())
    stamp(manifest, copy.deepcopy(manifest), User("bob"), policy_with())
    assert get_path(manifest, path) == '{"user":"ann","groups":[]}'


def test_an_update_cannot_give_a_pod_its_first_identity():
    pod = PodBuilder("p").scheduler("yunikorn")
    updated = pod.annotation(INFO, "given").build()
    stamp(updated, pod.build(), User("system:kube-controller-manager"), policy_with())
    assert updated["metadata"]["annotations"] == {}


async def test_overlapping_reads_of_an_owner_are_shared_and_a_name_that_is_none_is_not_read():
    paths = []

    async def request(method, path):
        paths.append(name := path.rpartition("/")[2])
        if name != "j":
            raise ApiError(404 if name == "gone" else 500, "no")
        return b'{"kind": "Job"}'

    owners = Owners(SimpleNamespace(request=request))
    found = await asyncio.gather(*(owners.read(JOB, "default", name) for name in ("j", "j", "gone", "a/b", "")))
    assert found == [{"kind": "Job"}, {"kind": "Job"}, None, None, None]
    await owners.read(JOB, "default", "j")
    assert paths == ["j", "gone", "j"]
    with pytest.raises(UnreadableError, match="cannot read Job broken: 500"):
        await owners.read(JOB, "default", "broken")
