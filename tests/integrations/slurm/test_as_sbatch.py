"""Scripts are read as the real sbatch read them. The data's header says how that was recorded."""

import shlex
from pathlib import Path

import pytest
import yaml

from moorage.core.errors import MoorageError
from moorage.integrations.slurm.sbatch.reading import read_request, split_command_line, wrapped

DATA = yaml.safe_load(Path(__file__).with_name("sbatch_cases.yaml").read_text(encoding="utf-8"))
CASES = DATA["cases"]


def read(case):
    command = split_command_line(shlex.split(case.get("command_line", "")), {})
    text = case.get("script", f"#!/bin/bash\n{case.get('header', '')}true\n")
    script = wrapped(command.wrap) if command.wrap else text.encode()
    return read_request(script, "job.sh", command.options, case.get("environment", {}))


def clock(seconds):
    days, minutes = divmod(seconds // 60, 24 * 60)
    return f"{f'{days}-' if days else ''}{minutes // 60:02}:{minutes % 60:02}:00"


def exported(export, environment):
    copied = {name: value for name, value in environment.items() if export.everything or name in export.names}
    return {name: value for name, value in (copied | export.values).items() if name in ("FOO", "BAR", "BAZ")}


def outcome(request, environment):
    """Put a request in the terms of the recording."""
    # 22.05 is older than SLURM_TRES_PER_TASK.
    variables = {name: value for name, value in request.variables.items() if name != "SLURM_TRES_PER_TASK"}
    assert variables.pop("SLURM_JOB_NAME") == request.name
    assert variables.pop("SLURM_JOB_PARTITION", "") == request.partition
    assert variables.pop("SLURM_JOB_NUM_NODES") == variables["SLURM_NNODES"]
    assert variables.pop("SLURM_NPROCS", None) == variables.get("SLURM_NTASKS")
    assert variables.get("SLURM_CPUS_PER_TASK", "1") == str(request.cpus_per_task)
    assert request.cpus is None or variables["SLURM_CPUS_ON_NODE"] == str(request.cpus)
    assert (variables.get("SLURM_OPEN_MODE") == "a") == request.append
    fields = {
        "JobName": request.name,
        "Partition": request.partition or "main",
        "TimeLimit": request.seconds and clock(request.seconds),
        "Requeue": int(request.requeue),
        "Mem": request.memory_bytes and request.memory_bytes // 2**20,
        "GpuType": request.gpus[0].type if request.gpus else None,
        "ReqNodeList": list(request.only_nodes),
        "ExcNodeList": list(request.excluded_nodes),
        "WorkDir": request.chdir,
        "StdIn": request.input,
        "StdOut": request.output,
        "StdErr": request.error,
        "ArrayTaskThrottle": request.array and request.array.throttle,
        "elements": request.array and list(request.array.indexes),
        "srun": list(request.tasks),
        "exported": exported(request.export, environment),
    }
    return in_text(variables | fields)


def in_text(fields):
    return {name: str(value) for name, value in fields.items() if value not in (None, "", [], {})}


@pytest.mark.parametrize("case", CASES, ids=[case["name"] for case in CASES])
def test_a_script_is_read_as_sbatch_read_it(case):
    here = case.get("here", {})
    if "refused" in here or ("refused" in case and "departure" not in case):
        with pytest.raises(MoorageError, match=here.get("refused")):
            read(case)
        return
    expected = in_text(DATA["usual"] | case.get("gave", {}) | here)
    assert outcome(read(case), case.get("environment", {})) == expected


def test_each_departure_is_real_and_explained():
    departing = [case for case in CASES if "departure" in case or "here" in case]
    assert {case["departure"] for case in departing} == set(DATA["departures"])
    for case in departing:
        if "refused" in case:
            assert "refused" not in case["here"], case["name"]
        else:
            real = DATA["usual"] | case["gave"]
            assert case["here"], case["name"]
            assert all(real.get(name) != value for name, value in case["here"].items()), case["name"]
