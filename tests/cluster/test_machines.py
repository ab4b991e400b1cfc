"""sbatch holds a job against the machines, for a user who is bound in one namespace and may not list nodes."""

import asyncio
from pathlib import Path

import yaml
from click.testing import CliRunner

from moorage.adapters.cli.main import main
from moorage.adapters.testing import NodeBuilder, PodBuilder
from tests.support.kube import collection, eventually
from tests.support.tenants import binding, building_site
from tests.support.webhook import attempt, printed, put

ROLE = Path(__file__).parents[2] / "deploy" / "submitter.yaml"
JOBS = collection("batch/v1", "Job", "default")
RESERVATIONS = collection("moorage.dev/v1alpha1", "Reservation")
RESERVATION = {
    "apiVersion": "moorage.dev/v1alpha1",
    "kind": "Reservation",
    "metadata": {"name": "paper"},
    "spec": {
        "start": "2100-01-01T00:00:00Z",
        "end": "2100-01-02T00:00:00Z",
        "nodeLabels": {"kubernetes.io/hostname": "b"},
        "queues": ["small"],
    },
}


def node(name, cpu, gpus=0):
    built = NodeBuilder(name).allocatable(cpu=cpu, memory="8Gi", gpus=gpus).label("kubernetes.io/hostname", name)
    return built.taint("nvidia.com/gpu") if gpus else built


async def test_whole_machines_listed_machines_and_what_could_never_fit(plane, kube, tmp_path):
    async with building_site(plane, tmp_path) as site:
        role = yaml.safe_load(ROLE.read_text()) | {"metadata": {"name": "submits-here"}}
        account = {"kind": "ServiceAccount", "name": "bob", "namespace": "default"}
        await site.add(role, binding("submits-here", account, "default"))
        token = await site.account("bob", "default")
        await site.until_allowed(token, JOBS)
        assert (await site.api_server.ask(token, "/api/v1/nodes")).status == 403

        async def sbatch(*options, code=0):
            words = [
                "sbatch",
                f"--kubeconfig={site.kubeconfig(token)}",
                "--image=i",
                "--parsable",
                *options,
                "--wrap=a",
            ]
            result = await asyncio.to_thread(CliRunner().invoke, main, words, catch_exceptions=False)
            assert result.exit_code == code, result.output
            return result

        async def placed(*options):
            """Do as the Job controller would, and return the pods' nodes and requests."""
            name = f"slurm-{(await sbatch(*options)).stdout.strip()}"
            job = await kube.request("GET", f"{JOBS}/{name}")
            owner = {"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": job["metadata"]["uid"]}
            template, names = job["spec"]["template"], [f"{name}-{index}" for index in range(2)]
            own = {"namespace": "default", "ownerReferences": [owner | {"controller": True}]}
            for each in names:
                metadata = template["metadata"] | own | {"name": each}
                await site.add({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]})
            nodes = sorted(await kube.bound(*names))
            return nodes, template["spec"]["containers"][0]["resources"]["requests"]

        for option in ("--exclusive", "--test-only"):
            assert "does not serve" in (await sbatch(option, code=1)).stderr

        daemon = PodBuilder("daemon").requests(cpu="250m").build()
        daemon["metadata"]["ownerReferences"] = [
            {"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "d", "uid": "1"}
        ]
        daemon["spec"] |= {"nodeName": "gpu-1", "schedulerName": "default-scheduler"}
        await site.add(node("gpu-1", "8500m", 8), node("gpu-2", "8500m", 8), node("a", 4), node("b", 16), daemon)
        await put(kube, next(each for each in printed("crds") if each["spec"]["names"]["kind"] == "Queue"))
        await eventually(lambda: attempt(kube.request("GET", collection("moorage.dev/v1alpha1", "Queue"))))
        queue = {"metadata": {"name": "small"}, "spec": {"limit": {"cpu": "2"}}}
        await site.add({"apiVersion": "moorage.dev/v1alpha1", "kind": "Queue", **queue})
        process = await site.replica("m")
        await process.ready()
        await site.register(process)

        async def answers():
            return len((await site.api_server.ask(token, "nodes", namespace="default")).json.get("items", ())) == 4

        await eventually(answers)
        try:
            await sbatch("--test-only", "-N2", "--gres=gpu:8")
            assert "have room for 2" in (await sbatch("--test-only", "-N20", "--gres=gpu:8", code=1)).stderr
            assert "have room for 1" in (await sbatch("--test-only", "-w", "a,nowhere", code=1)).stderr
            assert "names nowhere" in (await sbatch("--test-only", "-N2", "-w", "nowhere", code=1)).stderr
            assert "no node's label" in (await sbatch("-C", "fast", code=1)).stderr
            assert "the cluster has 2" in (await sbatch("--exclusive", "-N3", code=1)).stderr
            assert "small's limit" in (await sbatch("--test-only", "-psmall", "-c3", code=1)).stderr
            await put(kube, next(each for each in printed("crds") if each["spec"]["names"]["kind"] == "Reservation"))
            await eventually(lambda: attempt(kube.request("POST", RESERVATIONS, RESERVATION)))

            async def is_reserved():
                return "paper" in str((await site.api_server.ask(token, "nodes", namespace="default")).json)

            await eventually(is_reserved)
            assert "did you mean paper?" in (await sbatch("--reservation=papers", code=1)).stderr
            assert "only for the queue(s) small" in (await sbatch("--reservation=paper", code=1)).stderr
            job = await kube.request(
                "GET", f"{JOBS}/slurm-{int((await sbatch('--reservation=paper', '-psmall')).stdout)}"
            )
            assert job["metadata"]["annotations"]["moorage.dev/not-before"] == RESERVATION["spec"]["start"]
            assert "'values': ['b']" in str(job["spec"]["template"]["spec"]["affinity"])
            await kube.request("DELETE", RESERVATIONS)
            assert await placed("-w", "a,b") == (["a", "b"], {"cpu": "1"})
            whole = {"cpu": "8250m", "memory": "8Gi", "nvidia.com/gpu": "8"}
            assert await placed("--exclusive", "-N2", "--mem=0") == (["gpu-1", "gpu-2"], whole)
            assert "cannot start until" in (await sbatch("--gres=gpu:9")).stderr
        finally:
            await kube.request("DELETE", JOBS, propagationPolicy="Background")
            for kind in ("ConfigMap", "Secret", "Service"):
                await kube.request("DELETE", collection("v1", kind, "default"), labelSelector="kjobctl.x-k8s.io/mode")
