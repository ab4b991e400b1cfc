"""What `moorage release` does about the gates in jobs' templates, with the real Job controller."""

import asyncio
import json

from moorage.adapters.cli.release import following
from moorage.adapters.testing import JobBuilder
from tests.cluster.test_release import JOBS, _cluster, admin, jobs, run_release  # noqa: F401
from tests.support.control_plane import write_kubeconfig
from tests.support.helm import one, rendered
from tests.support.kube import collection, eventually
from tests.support.kueue import K
from tests.support.webhook import attempt

RBAC, GATES = "rbac.authorization.k8s.io/v1", [{"name": f"{K}topology"}]
DEPLOYMENTS, ROLE = (
    collection("apps/v1", "Deployment", "moorage-system"),
    f"{collection(RBAC, 'ClusterRole')}/moorage-release",
)


def gated(name, *, suspend):
    job = JobBuilder(name).completions(2).requests(cpu=1).queue("q").suspend(suspend).build()
    job["spec"]["template"]["spec"]["schedulingGates"] = GATES
    return job


async def test_the_later_pods_of_a_running_job_are_ungated_until_it_ends(plane, kube, admin, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr(following, "POLL_SECONDS", 0.1)
    monkeypatch.setattr(following, "SURVEY_SECONDS", 1)
    await kube.create(gated("runs", suspend=False), gated("waits", suspend=True))

    alone = await run_release(admin, "--serve", "kueue", "--dry-run")
    assert alone.exit_code == 1
    assert "the later pods of Job default/runs will be created with a scheduling gate" in alone.stderr
    assert "Run `moorage release --follow` yourself" in alone.stderr

    async def ungated(other_than=None):
        pods = await kube.items("Pod", labelSelector="job-name=runs")
        names = (pod["metadata"]["name"] for pod in pods if not pod["spec"].get("schedulingGates"))
        return next((name for name in names if name != other_than), None)

    (moorage,) = await kube.create(one(rendered(only=["schedulers"]), "Deployment"))
    try:
        for _ in range(2):
            result = await run_release(admin, "--serve", "kueue", "-o", "json")
            assert (result.exit_code, json.loads(result.stdout)["followed"]) == (0, ["Job default/runs"]), result.output
        waits = (await jobs(kube))["waits"]["spec"]
        assert (waits["suspend"], waits["template"]["spec"].get("schedulingGates")) == (False, None)
        pod = (await kube.request("GET", f"{DEPLOYMENTS}/moorage-release"))["spec"]["template"]["spec"]
        assert pod["containers"][0]["image"] == moorage["spec"]["template"]["spec"]["containers"][0]["image"]

        # What its container would do, with its service account's rights.
        account = f"{collection('v1', 'ServiceAccount', 'moorage-system')}/{pod['serviceAccountName']}"
        token = (await kube.request("POST", f"{account}/token", {"spec": {}}))["status"]["token"]
        kubeconfig = write_kubeconfig(tmp_path / "follower.yaml", plane.url, token, plane.ca)
        follower = asyncio.create_task(run_release(kubeconfig, *pod["containers"][0]["command"][2:]))
        with plane.controller_manager("job"):
            first = await eventually(ungated)
            await kube.patch(f"{JOBS}/runs", {"spec": {"parallelism": 2}})
            await eventually(lambda: ungated(first))
        assert not follower.done()
        await kube.request("DELETE", f"{JOBS}/runs", propagationPolicy="Background")
        ended = await asyncio.wait_for(follower, 30)
        assert (ended.exit_code, ended.stderr) == (0, "")
        assert not await attempt(kube.request("GET", ROLE))
    finally:
        owned = (collection(RBAC, "ClusterRoleBinding"), collection("scheduling.k8s.io/v1", "PriorityClass"))
        for path in (DEPLOYMENTS, ROLE, *(f"{each}/moorage-release" for each in owned)):
            await attempt(kube.request("DELETE", path))
