"""sbatch and the other commands in a job's pods, which run as processes with real tokens, under the chart's rights."""

import asyncio
import json
import re
import shutil
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from moorage.adapters.remote import Cluster
from moorage.adapters.remote.errors import RemoteError
from tests.support.helm import one, rendered
from tests.support.kube import collection, eventually
from tests.support.pods import Pods
from tests.support.researcher import Researcher
from tests.support.tenancy import kubeconfig_as
from tests.support.webhook import attempt, job, path_of, put, webhook_called

RBAC, USER = "rbac.authorization.k8s.io", "moorage.dev/user"
NAMESPACE = "inside"
PROFILE = Path(__file__).parents[2] / "examples" / "submitting" / "profile.yaml"
CHAIN = """#!/bin/bash
#SBATCH -J chain
set -e
mkdir next && cd next
echo "child $(LR=0.5 sbatch --parsable -d afterany:$SLURM_JOB_ID "$0")"
: $LR
sshare -U
PATH=/usr/bin:/bin
scontrol hold $(squeue --me -h -o %i | sort | tail -1)
squeue --me -h -o 'queued %j %u %r' | sort
scancel --name chain --state PD
sacct -n -P -X -o JobName,State
"""


def binding(name, subject, role="moorage-submitter", **metadata):
    return {
        "apiVersion": f"{RBAC}/v1",
        "kind": "RoleBinding",
        "metadata": {"name": name, "namespace": NAMESPACE, **metadata},
        "roleRef": {"apiGroup": RBAC, "kind": "ClusterRole", "name": role},
        "subjects": [subject],
    }


def refusal(kubeconfig, manifest):
    """Return why the API server would not create it, or nothing."""
    with Cluster(kubeconfig) as cluster:
        try:
            cluster.submit(manifest, dry_run=True)
        except RemoteError as error:
            return str(error)
    return ""


@pytest.fixture(scope="module")
def chart():
    return rendered({"image": {"pullSecrets": ["ours"]}}, only=["submitter", "job-accounts"])


@pytest.fixture
async def ada(plane, kube, chart):
    """She has the chart's role in one namespace, and her login name is not her name in the cluster."""
    await attempt(kube.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE}}))
    default = {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default", "namespace": NAMESPACE}}
    await put(kube, one(chart, "ClusterRole", "moorage-submitter"))
    others = [each for each in chart if each["kind"] != "ClusterRole"]
    await kube.create(others, default | {"imagePullSecrets": [{"name": "theirs"}]})
    await kube.create(binding("ada", {"kind": "User", "name": "ada@lab"}))
    ada = Researcher(kube, kubeconfig_as(plane, "ada@lab"))

    async def is_confined():
        return "a submitter may" in refusal(ada.kubeconfig, binding("bob", {"kind": "User", "name": "bob"}))

    await eventually(is_confined)
    yield ada
    for each in others:
        await attempt(kube.request("DELETE", path_of(each)))
    for kind in (("batch/v1", "Job"), ("v1", "ConfigMap"), ("v1", "ServiceAccount"), (f"{RBAC}/v1", "RoleBinding")):
        await kube.request("DELETE", collection(*kind, NAMESPACE), propagationPolicy="Background")


def sbatch(user, *words, code=0):
    return user.run("sbatch", f"--namespace={NAMESPACE}", "--image=lab", "--parsable", *words, code=code)


async def objects_of(kube, job_id):
    kinds = (("batch/v1", "Job"), ("v1", "ConfigMap"), ("v1", "Secret"), ("v1", "ServiceAccount"))
    found = {}
    for version, kind in (*kinds, (f"{RBAC}/v1", "RoleBinding")):
        selector = f"moorage.dev/slurm-job-id={job_id}"
        for each in (await kube.request("GET", collection(version, kind, NAMESPACE), labelSelector=selector))["items"]:
            found[kind] = each | {"apiVersion": version, "kind": kind}
    return found


async def token_of_new_pod(kube, root, name, *, owned=True):
    """Do as the Job controller and the kubelet would."""
    template = root["spec"]["template"]
    owner = {"apiVersion": "batch/v1", "kind": "Job", "controller": True}
    owner |= {key: root["metadata"][key] for key in ("name", "uid")}
    metadata = {"name": name, "namespace": NAMESPACE} | ({"ownerReferences": [owner]} if owned else {})
    await kube.create({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]})
    path = f"{collection('v1', 'ServiceAccount', NAMESPACE)}/{template['spec']['serviceAccountName']}/token"
    bound = {"boundObjectRef": {"apiVersion": "v1", "kind": "Pod", "name": name}}
    return (await kube.request("POST", path, {"spec": bound}))["status"]["token"]


class PodsWithToken(Pods):
    def __init__(self, objects, directory, plane, token):
        super().__init__(objects, directory)
        self._plane, self._token = plane, token

    def _fill(self, folder, volume):
        super()._fill(folder, volume)
        if "projected" in volume:
            (folder / "token").write_text(self._token)
            shutil.copy(self._plane.ca, folder / "ca.crt")

    def _run(self, container, index):
        server = urlsplit(self._plane.url)
        given = {"KUBERNETES_SERVICE_HOST": server.hostname, "KUBERNETES_SERVICE_PORT": str(server.port)}
        if container["name"] != "slurm-commands":
            # None of the job's own settings may disturb the commands.
            given |= {"PYTHONHOME": "/nowhere", "KUBECONFIG": "/nowhere"}
        env = [*container.get("env", ()), *({"name": name, "value": value} for name, value in given.items())]
        command = [*container["command"], *container.get("args", ())]
        return super()._run(container | {"env": env, "command": command}, index)


async def test_a_script_resubmits_itself_as_the_same_user(plane, kube, start, ada, tmp_path):
    (script := tmp_path / "chain.sh").write_text(CHAIN)
    async with webhook_called(kube, start, "--serve", "yunikorn"):
        parent = await objects_of(kube, sbatch(ada, script).stdout.strip())
        token = await token_of_new_pod(kube, parent["Job"], "first")
        pods = PodsWithToken(parent.values(), tmp_path, plane, token)
        assert await asyncio.to_thread(lambda: pods.start().wait()) == [0], pods.log()
        child = await objects_of(kube, re.search(r"child (\d+)", pods.log())[1])

        async def submitted_with(token, manifest):
            headers = {"Authorization": f"Bearer {token}"}
            path = collection("batch/v1", "Job", manifest["metadata"]["namespace"])
            async with kube.session.post(path, json=manifest, params={"dryRun": "All"}, headers=headers) as reply:
                return await reply.json()

        claimed = job("claimed", namespace=NAMESPACE)
        claimed["metadata"]["annotations"] = {USER: "bob"}
        claimed["spec"]["template"]["spec"]["schedulerName"] = "yunikorn"
        made = await submitted_with(token, claimed)
        assert made["metadata"]["annotations"][USER] == "ada@lab"
        identity = made["spec"]["template"]["metadata"]["annotations"]["yunikorn.apache.org/user.info"]
        assert json.loads(identity)["user"] == "ada@lab"
        assert (await submitted_with(token, job("elsewhere")))["code"] == 403
        stray = await token_of_new_pod(kube, parent["Job"], "stray", owned=False)
        assert "only from the pods of a Job" in (await submitted_with(stray, claimed))["message"]

    assert "queued chain ada JobHeldUser\n" in pods.log()
    assert pods.log().endswith("chain|CANCELLED\n")
    for each in (parent, child):
        assert each["Job"]["metadata"]["annotations"][USER] == "ada@lab"
        owners = {each[kind]["metadata"]["ownerReferences"][0]["uid"] for kind in ("ServiceAccount", "RoleBinding")}
        assert owners == {each["Job"]["metadata"]["uid"]}
        assert each["Job"]["spec"]["template"]["spec"]["imagePullSecrets"] == [{"name": "theirs"}, {"name": "ours"}]
    (container,) = child["Job"]["spec"]["template"]["spec"]["containers"]
    assert (container["image"], container["workingDir"]) == ("lab", str(pods.work / "next"))
    assert "Secret" in child


async def test_only_a_job_that_needs_an_account_gets_one(kube, ada):
    needs = {
        ("--wrap=trap 'sbatch $0' USR1",): True,
        ("--wrap=snakemake -j9 \\\n --executor slurm",): True,
        ("--wrap=scontrol show job $other",): True,
        ("--slurm-commands", "--wrap=nextflow run a.nf"): True,
        ("--no-slurm-commands", "--wrap=squeue"): False,
        ("--wrap=scontrol show job $SLURM_JOB_ID; scontrol show hostnames; cat a.sbatch # sbatch",): False,
        ('--wrap=scontrol requeue "${SLURM_JOB_ID}"',): False,
        ("--wrap=snakemake --executor slurm-jobstep",): False,
    }
    made = {words: await objects_of(kube, sbatch(ada, *words).stdout.strip()) for words in needs}
    assert {words: "RoleBinding" in objects for words, objects in made.items()} == needs


async def test_what_is_lacking_is_said_at_submission(plane, kube, ada, chart):
    role = one(chart, "ClusterRole", "moorage-submitter")
    # All but the right to delete Secrets and Services, so the role would give the job more than its submitter has.
    rules = [rule | {"verbs": ["create"]} if "secrets" in rule["resources"] else rule for rule in role["rules"]]
    await put(kube, role | {"metadata": {"name": "lesser"}, "rules": rules})
    await kube.create(binding("bob", {"kind": "User", "name": "bob"}, "lesser"))
    bob = Researcher(kube, kubeconfig_as(plane, "bob"))

    async def may_submit():
        return not refusal(bob.kubeconfig, job("probe", namespace=NAMESPACE))

    await eventually(may_submit)
    said = sbatch(bob, "--wrap=sbatch next.sh", code=1).stderr
    assert re.search("line 2: sbatch cannot reach .* ask an administrator to bind you to that role in inside", said)
    from_files = ("sbatch", "--profile=lab", f"--from={PROFILE}", f"--namespace={NAMESPACE}", "-t1", "--wrap=squeue")
    assert "leave out --from" in ada.run(*from_files, code=1).stderr
    await kube.request("DELETE", path_of(one(chart, "ConfigMap", "moorage-client")))
    assert "rbac.jobAccounts" in sbatch(ada, "--wrap=squeue", code=1).stderr
    assert not (await kube.request("GET", collection("batch/v1", "Job", NAMESPACE)))["items"]
    assert "cannot reach the cluster" in sbatch(ada, "--wrap=echo 'now run sacct'").stderr


async def test_a_submitter_can_give_the_role_only_to_a_jobs_account(ada):
    owned = {"ownerReferences": [{"apiVersion": "batch/v1", "kind": "Job", "name": "a", "uid": "1"}]}
    own = {"kind": "ServiceAccount", "name": "moorage-job-a", "namespace": NAMESPACE}
    account = {"apiVersion": "v1", "kind": "ServiceAccount"}
    metadata = {"name": "moorage-job-a", "namespace": NAMESPACE, **owned}
    assert refusal(ada.kubeconfig, binding("moorage-job-a", own, **owned)) == ""
    for manifest in (
        binding("moorage-job-a", own),
        binding("moorage-job-a", own | {"name": "default"}, **owned),
        binding("moorage-job-a", own | {"namespace": "default"}, **owned),
        binding("moorage-job-a", {"kind": "Group", "name": "moorage-job-a"}, **owned),
        account | {"metadata": metadata | {"name": "deployer"}},
        account | {"metadata": metadata | {"annotations": {"example.com/role": "admin"}}},
    ):
        assert "a submitter may" in refusal(ada.kubeconfig, manifest), manifest
