"""The real MPICH and Open MPI, over two pods.

MPICH_PREFIX and OPENMPI_PREFIX each name a prefix, such as a conda environment, whose bin has mpiexec and a
python3 with mpi4py. Their launchers listen on every interface, so run these in a network namespace. Open MPI's
daemons shun loopback, so give that a dummy interface with an address.
"""

import os

import pytest

from tests.support.pods import PATH

SUM = 'from mpi4py import MPI; c = MPI.COMM_WORLD; print(f"rank {c.rank} of {c.size} sum {c.allreduce(1)}\\n", end="")'
RIGHT = [f"rank {rank} of 4 sum 4" for rank in range(4)]
SETTINGS = """
export FI_PROVIDER=tcp FI_TCP_IFACE=lo UCX_NET_DEVICES=lo UCX_TLS=tcp,self,sm
export OMPI_MCA_pml=ob1 OMPI_MCA_btl=tcp,self OMPI_MCA_btl_tcp_if_include=lo
export HOME=$PWD OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
"""


@pytest.fixture
def run(job):
    def run(library, launcher, program=SUM):
        prefix = os.environ.get(f"{library}_PREFIX") or pytest.skip(f"{library}_PREFIX is not set")
        body = f'{SETTINGS}{launcher} python3 -c "$1"'
        pods = job(body, "-N2 --ntasks-per-node=2", [program], path=f"{prefix}/bin:{PATH}").start()
        status, log = pods.wait()[0], pods.log()
        print(log)
        return status, sorted(line for line in log.splitlines() if line.startswith("rank ")), log

    return run


@pytest.mark.parametrize(
    ("library", "launcher"),
    [
        ("MPICH", "srun"),
        ("MPICH", "srun --mpi=pmix"),
        ("MPICH", "mpiexec -iface lo"),
        ("OPENMPI", "mpirun --bind-to none"),
    ],
)
def test_an_all_reduce_is_right(run, library, launcher):
    assert run(library, launcher)[:2] == (0, RIGHT)


@pytest.mark.parametrize(("ending", "status"), [("c.Abort(7)", 7), ("os.kill(os.getpid(), 9)", 137)])
def test_a_rank_that_fails_ends_the_others(run, ending, status):
    program = f"import os, time; from mpi4py import MPI; c = MPI.COMM_WORLD; c.rank == 3 and {ending}; time.sleep(600)"
    assert run("MPICH", "srun", program)[0] == status


@pytest.mark.parametrize("launcher", ["srun", "srun --mpi=pmix"])
def test_open_mpi_under_srun_fails_and_says_what_to_do(run, launcher):
    status, ranks, log = run("OPENMPI", launcher)
    assert (status != 0, ranks, "Start it with mpirun" in log) == (True, [], True)
