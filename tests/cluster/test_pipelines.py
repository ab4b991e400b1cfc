"""sbatch's dependencies and holds, from submission to squeue, with the real Job controller."""

from moorage.adapters.testing import NodeBuilder
from tests.support.actors import acting, kubelets
from tests.support.kube import eventually

RUNS, WAITS, NEVER = "R None", "PD Dependency", "PD DependencyNeverSatisfied"
OTHERS = ("ok", "bad", "held", "cancelled", "running", "unknown")

# What Slurm 22.05.8's squeue gave for a job with these options, beside jobs in the states of OTHERS.
BY_TYPE = {
    "after": (RUNS, RUNS, WAITS, RUNS, RUNS, RUNS),
    "afterany": (RUNS, RUNS, WAITS, RUNS, WAITS, RUNS),
    "afterok": (RUNS, NEVER, WAITS, NEVER, WAITS, RUNS),
    "afternotok": (NEVER, RUNS, WAITS, RUNS, WAITS, RUNS),
}
# The same for an array whose first element has succeeded, whose second has failed, and whose third runs.
ELEMENTS = ("", "_1", "_2", "_3")
ON_ARRAY = {
    "afterany": (WAITS, RUNS, RUNS, WAITS),
    "afterok": (WAITS, RUNS, NEVER, WAITS),
    "afternotok": (WAITS, NEVER, RUNS, WAITS),
}
SLURM_GAVE = {
    **{f"-d{kind}:{{{other}}}": gave for kind, row in BY_TYPE.items() for other, gave in zip(OTHERS, row, strict=True)},
    "-d{bad}": RUNS,
    "-d{running}": WAITS,
    "-d{ok},{running}": WAITS,
    "-dafterok:{ok}:{running}": WAITS,
    "-dafterok:{ok}:{bad}": NEVER,
    "-dafterok:{running}:{bad}": NEVER,
    "-dafterok:{bad}?afterok:{ok}": RUNS,
    "-dafterok:{bad}?afterok:{running}": WAITS,
    "-dafterok:{bad}?afternotok:{ok}": NEVER,
    "-dafterany:{unknown}?afterok:{running}": RUNS,
    "-dafterok:{ok},afternotok:{bad}": RUNS,
    "-dafterok:{ok},afterok:{bad}?afterok:{ok}": RUNS,
    "-dAFTEROK:{ok}": RUNS,
    "-dafterburstbuffer:{ok}": RUNS,
    "-d0": RUNS,
    "-dafterok:": "refused",
    "-dafterok:x": "refused",
    "-dafterok:0": "refused",
    "-dafterok:{ok},": "refused",
    "-dbefore:{ok}": "refused",
    "-Jrunning -dsingleton": WAITS,
    "-Jlonely -dsingleton": RUNS,
    "-H": "PD JobHeldUser",
    "-H -d{running}": "PD JobHeldUser",
    "--begin=now+1hour": "PD BeginTime",
    **{
        f"-d{kind}:{{array}}{element}": gave
        for kind, row in ON_ARRAY.items()
        for element, gave in zip(ELEMENTS, row, strict=True)
    },
    "-dafter:{array}": RUNS,
    "-dafterany:{array}_[1-2]": RUNS,
    "-dafterok:{array}_[1-2]": NEVER,
    "-daftercorr:{ok}": RUNS,
    "-daftercorr:{array}": WAITS,
    "-a2 -daftercorr:{ok}": (RUNS,),
    "-a1-4 -daftercorr:{array}": (RUNS, NEVER, WAITS, WAITS),
    "-Jrunning -dsingleton?afterok:{ok}": RUNS,
    "-Jrunning -dsingleton?afterok:{bad}": WAITS,
    "--kill-on-invalid-dep=yes -dafterok:{bad}": "CA DependencyNeverSatisfied",
    "--kill-on-invalid-dep=yes -dafterok:{running}": WAITS,
    "--nice": RUNS,
    "-dafter:{running}+5": WAITS,
    "-dafterok:{ok}+5": RUNS,
    "-dafterok:{array}_9": RUNS,
    "--nice=x": RUNS,
}
# Slurm's present source refuses these, and so does Moorage.
NOW_REFUSED = ("-dafterok:{unknown}", "-dafternotok:{unknown}", "-dafterok:{ok},afterok:{bad}?afterok:{ok}")
DIFFERENT = {
    # Slurm ignores the delay, the missing element and the value.
    **dict.fromkeys(("-dafterok:{ok}+5", "-dafterok:{array}_9", "--nice=x"), "refused"),
    # Once the other job has started, all that is left to wait for is a time.
    "-dafter:{running}+5": "PD BeginTime",
}


async def test_jobs_wait_as_they_did_in_slurm(plane, kube, start, researcher):
    expected = SLURM_GAVE | dict.fromkeys(NOW_REFUSED, "refused") | DIFFERENT

    def sbatch(*options, code=0):
        return researcher.run("sbatch", "--image=lab", "--parsable", *options, "--wrap=true", code=code).stdout.strip()

    async def shows(states):
        def shown():
            rows = researcher.run("squeue", "-h", "-r", "-tall", "-o%i %t %r").stdout.splitlines()
            found = {}
            for name, _, state in sorted(row.partition(" ") for row in rows):
                job_id, is_element, _ = name.partition("_")
                found[job_id] = (*found.get(job_id, ()), state) if is_element else state
            return {job_id: state for job_id, state in found.items() if job_id in states}

        async def agrees():
            return shown() == states

        try:
            await eventually(agrees, every=0.5)
        finally:
            assert shown() == states

    async def end(job_id, phase, index=0):
        (pod,) = (name for name in await kube.nodes_of_pods() if name.startswith(f"slurm-{job_id}-{index}-"))
        await kube.finish(pod, phase)

    await kube.create(NodeBuilder("n").allocatable(cpu=128, memory="1Ti"))
    ids = {name: sbatch(f"-J{name}", *["-H"] * (name in ("held", "cancelled"))) for name in OTHERS[:-1]}
    ids["array"] = sbatch("-a1-3")
    await start()
    with plane.controller_manager("job"):
        async with acting(kube, kubelets):
            await shows(dict.fromkeys((ids["ok"], ids["bad"], ids["running"]), RUNS) | {ids["array"]: (RUNS,) * 3})
            researcher.run("scancel", ids["cancelled"])
            await end(ids["ok"], "Succeeded")
            await end(ids["bad"], "Failed")
            await end(ids["array"], "Succeeded")
            await end(ids["array"], "Failed", 1)
            made = {
                options: sbatch(*options.format(**ids, unknown=99).split(), code=int(gave == "refused"))
                for options, gave in expected.items()
            }
            await shows({made[options]: gave for options, gave in expected.items() if gave != "refused"})

            researcher.run("scontrol", "release", ids["held"])
            await end(ids["running"], "Succeeded")
            later = {"-dafter:{held}": RUNS, "-dafterok:{running}": RUNS, "-dafternotok:{running}": NEVER}
            await end(ids["array"], "Succeeded", 2)
            later |= {"-a1-4 -daftercorr:{array}": (RUNS, NEVER, RUNS, NEVER), "-dafternotok:{array}": RUNS}
            later |= {"-Jrunning -dsingleton": RUNS, "-dafterok:{held}": WAITS}
            await shows({made[options]: state for options, state in later.items()})
