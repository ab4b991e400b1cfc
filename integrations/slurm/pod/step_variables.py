"""What a step's tasks are told of themselves."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence

from .gpu_binding import bound_to
from .steps import Seat, Want

# What Slurm gives for the index of a job that is in no array.
NO_INDEX = 4294967294


class Step:
    """A step with its tasks' places, from which their variables follow."""

    def __init__(
        self,
        number: int,
        seats: Sequence[Seat],
        want: Want,
        nodes: Sequence[str],
        options: Mapping[str, str],
        environment: Mapping[str, str],
    ) -> None:
        self.seats = seats
        self.want = want
        self.name = f"{environment.get('SLURM_JOB_ID', '')}.{number}"
        self._number = number
        self._nodes = nodes
        self._options = options
        self._job = environment
        self._places = {seat.node: place for place, seat in enumerate(seats)}
        self._first_ranks = [0, *itertools.accumulate(seat.tasks for seat in seats)]
        self._of_step = self._common()
        sharing = options.get("ntasks-per-gpu") or environment.get("SLURM_NTASKS_PER_GPU")
        implied = f"per_task:{want.gpus_per_task}" if want.gpus_per_task else f"single:{sharing}" if sharing else ""
        self._binding = options.get("gpu-bind") or implied

    def ranks(self, seat: Seat) -> range:
        place = self._places[seat.node]
        return range(self._first_ranks[place], self._first_ranks[place + 1])

    def of_node(self, seat: Seat) -> dict[str, str]:
        gpus = ",".join(map(str, seat.gpus))
        of_gpus = {"SLURM_STEP_GPUS": gpus, "SLURM_GPUS_ON_NODE": str(len(seat.gpus)), **self._visible(seat.gpus)}
        return {
            **self._of_step,
            "SLURM_NODEID": str(self._places[seat.node]),
            "SLURMD_NODENAME": self._nodes[seat.node],
            "SLURM_GTIDS": ",".join(map(str, self.ranks(seat))),
            **(of_gpus if gpus else {}),
        }

    def of_task(self, seat: Seat, rank: int) -> dict[str, str]:
        local, gpus = rank - self.ranks(seat).start, seat.gpus or range(int(self._job.get("SLURM_GPUS_ON_NODE", 0)))
        seen = () if self._options.get("gres") == "none" else gpus and bound_to(self._binding, gpus, local)
        own = self._visible(seen) if seen != gpus and gpus else {}
        return {"SLURM_PROCID": str(rank), "SLURM_LOCALID": str(local), **own}

    def fields(self, seat: Seat, rank: int) -> dict[str, str]:
        """Return the values for a pattern of file names."""
        job_id, index = self._job.get("SLURM_JOB_ID", ""), self._job.get("SLURM_ARRAY_TASK_ID", str(NO_INDEX))
        return {
            "A": self._job.get("SLURM_ARRAY_JOB_ID", job_id),
            "a": index,
            "b": index[-1:],
            "J": self.name,
            "j": job_id,
            "N": self._nodes[seat.node].partition(".")[0],
            "n": str(self._places[seat.node]),
            "r": "0",
            "s": str(self._number),
            "t": str(rank),
            "u": self._job.get("SLURM_JOB_USER", ""),
            "x": self._job.get("SLURM_JOB_NAME", ""),
        }

    def _common(self) -> dict[str, str]:
        tasks, nodes, layout = str(self.want.tasks), str(len(self.seats)), folded(seat.tasks for seat in self.seats)
        of_job = {"SLURM_NTASKS": tasks, "SLURM_NPROCS": tasks, "SLURM_NNODES": nodes, "SLURM_TASKS_PER_NODE": layout}
        given = {
            "SLURM_CPUS_PER_TASK": "cpus-per-task",
            "SLURM_NTASKS_PER_NODE": "ntasks-per-node",
            "SLURM_JOB_NAME": "job-name",
        }
        return {
            **({} if "preserve-env" in self._options else of_job),
            **{variable: self._options[name] for variable, name in given.items() if name in self._options},
            "SLURM_STEP_ID": str(self._number),
            "SLURM_STEPID": str(self._number),
            "SLURM_STEP_NUM_TASKS": tasks,
            "SLURM_STEP_NUM_NODES": nodes,
            "SLURM_STEP_TASKS_PER_NODE": layout,
            "SLURM_STEP_NODELIST": ",".join(self._nodes[seat.node] for seat in self.seats),
            "SLURM_LAUNCH_NODE_IPADDR": self._job.get("SLURM_NODE_IP", ""),
        }

    def _visible(self, gpus: Sequence[int]) -> dict[str, str]:
        return {self._job.get("SLURM_GPU_VARIABLE", "CUDA_VISIBLE_DEVICES"): ",".join(map(str, gpus))}


def folded(counts: Iterable[int]) -> str:
    """Write 2,2,2,1 as 2(x3),1."""
    runs = ((count, len(list(run))) for count, run in itertools.groupby(counts))
    return ",".join(f"{count}(x{times})" if times > 1 else str(count) for count, times in runs)
