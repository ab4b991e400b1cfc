"""The real submitit, Snakemake, dask-jobqueue, MPICH and Open MPI, unchanged, through `moorage slurm-commands`.

docs/contributing.md has the variables that say where they are. Without those, no cluster is started.
"""

import json
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.node.cluster import NODES
from tests.node.control_plane import ADDRESS
from tests.node.images import BASE
from tests.node.jobs import PODS
from tests.node.namespaces import run

PROGRAMS = Path(__file__).with_name("clients")
CLIENTS, MPICH, OPENMPI = VARIABLES = ("SLURM_CLIENTS_PREFIX", "MPICH_PREFIX", "OPENMPI_PREFIX")
SNAKEMAKE = "snakemake --executor slurm --jobs 3 --slurm-init-seconds-before-status-checks 5"
SUM = """#!/bin/bash
#SBATCH --nodes=2 --ntasks-per-node=2 --gpus-per-node=2 --cpus-per-task=10m --time=5
export PATH={prefix}/bin:$PATH OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
{launcher} python3 -c 'from mpi4py import MPI
world = MPI.COMM_WORLD
found = world.gather((world.allreduce(10**world.rank), MPI.Get_processor_name()))
world.rank or print(*(f"sum {{total}} on {{host}}" for total, host in found), sep="\\n")'
"""


def needs(variable):
    return pytest.mark.skipif(not os.environ.get(variable), reason=f"{variable} is not set: see docs/contributing.md")


def profile(name, folders):
    """A profile whose pods have these folders of the machine at the same paths, as on a shared file system."""
    volumes = {f"folder-{number}": str(folder) for number, folder in enumerate(folders)}
    mounts = [{"name": volume, "mountPath": path} for volume, path in volumes.items()]
    pod = {
        "containers": [{"name": "main", "image": BASE, "workingDir": str(folders[0]), "volumeMounts": mounts}],
        "volumes": [{"name": volume, "hostPath": {"path": path}} for volume, path in volumes.items()],
    }
    head = {"apiVersion": "kjobctl.x-k8s.io/v1alpha1", "metadata": {"name": name}}
    return [
        head | {"kind": "JobTemplate", "template": {"spec": {"template": {"spec": pod}}}},
        head | {"kind": "ApplicationProfile", "spec": {"supportedModes": [{"name": "Slurm", "template": name}]}},
    ]


@pytest.fixture(scope="module")
def ada(admin, new):
    admin.install(new)
    admin.kubectl("apply", "--server-side", "--filename=-", input=admin.moorage("crds", "kjob"))
    admin.kubectl("wait", "--for=condition=Established", "crd", "--all")
    return admin.researcher()


@pytest.fixture(scope="module")
def installed():
    """The folders that hold the programs. A virtual environment needs its interpreter's too."""
    prefixes = [os.environ[each] for each in VARIABLES if os.environ.get(each)]
    bases = [run(f"{each}/bin/python3", "-c", "import sys; print(sys.base_prefix)").strip() for each in prefixes]
    return sorted({*prefixes, *bases} - {"/usr"})


@pytest.fixture
def shell(cluster, admin, ada, jobs, installed):
    """Runs a line as on a login node: in the shared folder, with Slurm's commands and the clients on the PATH."""
    name = re.sub(r"[^a-z0-9]+", "-", jobs.shared.name.lower()).strip("-")
    admin.apply(*profile(name, [jobs.shared, *installed]))
    shutil.copytree(PROGRAMS, jobs.shared, dirs_exist_ok=True)
    path = ada.moorage("slurm-commands", cluster.directory / "slurm-commands")
    clients = f"PATH={os.environ[CLIENTS]}/bin:$PATH" if os.environ.get(CLIENTS) else ""
    return lambda line: ada.shell(f"{path}{clients}\nexport MOORAGE_PROFILE={name}\n{line}", cwd=jobs.shared)


@needs(CLIENTS)
def test_submitit_runs_a_job_and_an_array(shell):
    assert json.loads(shell("python submitit_jobs.py plain")) == [49, 4, "FailedJobError", 16]


@needs(CLIENTS)
def test_submitit_learns_that_its_job_was_killed(shell):
    assert json.loads(shell("python submitit_jobs.py killed")) == ["UncompletedJobError", "FAILED"]


@needs(CLIENTS)
def test_submitit_is_cancelled_with_no_checkpoint(shell):
    assert json.loads(shell("python submitit_jobs.py cancelled")) == ["UncompletedJobError", "CANCELLED"]
    assert "Caught signal" not in shell("cat logs/*.out")


@needs(CLIENTS)
def test_submitit_saves_a_checkpoint_and_requeues_itself(shell):
    assert json.loads(shell("python submitit_jobs.py requeued")) == {"starts": 2, "restarts": "1"}


@needs(CLIENTS)
def test_submitit_resumes_from_its_checkpoint_after_an_eviction(cluster, shell, jobs):
    with ThreadPoolExecutor() as threads:
        result = threads.submit(shell, "python submitit_jobs.py training")
        cluster.until("it trains", (jobs.shared / "training").exists)
        (pod,) = cluster.get(PODS, fieldSelector="status.phase!=Succeeded,status.phase!=Failed")["items"]
        name = pod["metadata"]["name"]
        cluster.post(
            f"{PODS}/{name}/eviction", {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        )
    assert json.loads(result.result()) == {"starts": 2, "restarts": "1"}


@needs(CLIENTS)
def test_snakemake_runs_two_rules_and_reports_the_one_that_fails(shell, jobs):
    said = shell(f"! {SNAKEMAKE} second broken --keep-going 2>&1")

    ended = dict(line.split("|") for line in shell("sacct -nP -S now-1hour -o JobID,State").splitlines())
    (failed,) = re.findall(r"SLURM-job '(\d+)' failed, SLURM status is: 'FAILED'", said)
    succeeded = [host.split("-")[1] for host in jobs.lines("second.txt")]
    assert [ended[each] for each in (*succeeded, failed)] == ["COMPLETED", "COMPLETED", "FAILED"]
    assert "no such sample" in (jobs.shared / f".snakemake/slurm_logs/rule_broken/{failed}.log").read_text()


@needs(CLIENTS)
def test_snakemake_waits_for_the_end_of_an_array(shell, jobs):
    """It takes the state of the element that has the array's own id for that of them all."""
    shell(f"{SNAKEMAKE} sample-a.txt sample-b.txt --slurm-array-jobs=sample")
    assert jobs.lines("sample-a.txt") + jobs.lines("sample-b.txt") == ["a", "b"]


@needs(CLIENTS)
def test_dask_computes_on_two_workers_and_cancels_them(cluster, shell):
    total, ids = json.loads(shell(f"python dask_sum.py {ADDRESS}"))

    assert (total, len(set(ids))) == (285, 2)
    assert shell(f"sacct -nP -o State -j {','.join(ids)}").split() == ["CANCELLED"] * 2


@pytest.mark.parametrize(
    ("library", "launcher"),
    [
        pytest.param(MPICH, "srun", marks=needs(MPICH), id="mpich-srun"),
        pytest.param(MPICH, "mpiexec", marks=needs(MPICH), id="mpich-mpiexec"),
        pytest.param(OPENMPI, "mpirun", marks=needs(OPENMPI), id="openmpi-mpirun"),
    ],
)
def test_an_all_reduce_is_right(shell, jobs, library, launcher):
    (jobs.shared / "sum.sbatch").write_text(SUM.format(prefix=os.environ[library], launcher=launcher))
    number = shell("sbatch --parsable --wait --output=sum.out sum.sbatch").strip()

    name = f"slurm-{number}"
    assert jobs.lines("sum.out") == [f"sum 1111 on {name}-{rank // 2}" for rank in range(4)]
    assert jobs.nodes(name) == NODES
