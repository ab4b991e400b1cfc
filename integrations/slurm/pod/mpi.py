"""Which steps are served PMI, and what their tasks are told of it."""

from __future__ import annotations

import posixpath
from collections.abc import Mapping, Sequence

# With no PMIx server, each process of Open MPI 5 runs alone as rank 0 of 1, and succeeds. Asking the PMIx library for a
# plugin that does not exist makes MPI_Init fail instead, and print this name. Other programs never load that library.
NO_PMIX = "srun-has-no-PMIx-so-use-mpirun"
NO_PMIX_ADVICE = (
    "this program needs PMIx, as Open MPI does, and srun serves only PMI-1 and PMI-2. Start it with mpirun in place "
    "of srun, or give --mpi=none if each task is meant to run alone"
)
_PMIX_PLUGIN = "PMIX_MCA_bfrops"
_OF_A_STEP = ("PMI_FD", "PMI_JOBID", "PMI_RANK", "PMI_SIZE")
# They serve their own ranks, and not all their releases say --mpi=none.
_LAUNCHERS = ("hydra_bstrap_proxy", "hydra_pmi_proxy", "mpiexec", "mpirun", "orted", "pmi_proxy", "prted")


def is_served(options: Mapping[str, str], command: Sequence[str], tasks: int) -> bool:
    """A lone task is rightly rank 0 of 1 with no server, and may then start MPI programs in any way it likes."""
    if "external-launcher" in options or posixpath.basename(command[0]).partition(".")[0] in _LAUNCHERS:
        return False
    return options.get("mpi") != "none" and (tasks > 1 or options.get("mpi") == "pmi2")


def variables(name: str, tasks: int) -> dict[str, str]:
    """The agent adds PMI_RANK and PMI_FD."""
    return {"PMI_JOBID": name, "PMI_SIZE": str(tasks), **({_PMIX_PLUGIN: NO_PMIX} if tasks > 1 else {})}


def without_outer_step(environment: Mapping[str, str]) -> dict[str, str]:
    """A step within a step must not take its parent's socket and rank for its own."""
    return {name: value for name, value in environment.items() if name not in _OF_A_STEP and value != NO_PMIX}
