"""Every option of sbatch, and what becomes of it here."""

from enum import Enum, auto

import msgspec


class Takes(Enum):
    """Whether an option takes a value."""

    NOTHING = ""
    VALUE = "="
    # Only a joined one: --nice=5, never --nice 5.
    OPTIONAL_VALUE = "[=]"


class Support(Enum):
    """What becomes of an option here."""

    IMPLEMENTED = auto()
    # It has no meaning here, and the job's results are the same without it.
    NOTED = auto()
    # Losing it would change the results.
    REFUSED = auto()


class Option(msgspec.Struct, frozen=True):
    """One of sbatch's options. `reason` says why one that is not implemented is not."""

    name: str
    letter: str
    takes: Takes
    support: Support
    reason: str


# An option is written as its name, then /letter if it has one, then the mark of what it takes.
_IMPLEMENTED = """
    begin/b= dependency/d= hold/H kill-on-invalid-dep= nice[=]
    array/a= chdir/D= cpus-per-gpu= cpus-per-task/c= error/e= exclude/x= export= gpus/G= gpus-per-node= gpus-per-task=
    gres= ignore-pbs input/i= job-name/J= mem= mem-per-cpu= mem-per-gpu= mem-per-task= mincpus= no-requeue nodelist/w=
    nodes/N= ntasks/n= ntasks-per-gpu= ntasks-per-node= open-mode= output/o= overcommit/O parsable partition/p=
    quiet/Q requeue[=] signal= gpu-bind= test-only time/t= use-min-nodes wait/W wrap=
    constraint/C= container-image= container-mounts= container-workdir= exclusive[=] reservation=
    container-env= container-mount-home container-name= container-readonly container-remap-root container-writable
    no-container-entrypoint no-container-mount-home no-container-remap-root
    slurm-commands no-slurm-commands
"""

_NOTED = {
    "no mail is sent": "mail-type= mail-user=",
    "there is no Slurm accounting": "account/A= acctg-freq= comment= extra= mcs-label= profile= wckey=",
    "the queue and the priority class set the order": "priority= qos/q=",
    "the kubelet chooses the cores, memory and devices": """
        core-spec/S= cores-per-socket= extra-node-info/B= gres-flags= hint= mem-bind= ntasks-per-core=
        ntasks-per-socket= sockets-per-node= thread-spec= threads-per-core= tres-bind=
    """,
    "a job cannot tune its nodes": "cpu-freq= delay-boot= gpu-freq= network= power= reboot",
    "a pod gets what it asks for and no more, so give -c and --mem": "oversubscribe/s",
    "the image's entrypoint is not run": "container-entrypoint-log",
    "the scheduler chooses the nodes": """
        consolidate-segments contiguous prefer= segment= spread-job spread-segments switches=
    """,
    "the job gets the whole of its --time": "time-min=",
    "the job keeps the memory it asks for": "mem-update=",
    "scratch space comes from the template's volumes": "tmp=",
    "the environment and its limits come from the image": "get-user-env[=] propagate[=]",
    "Kubernetes starts and ends the pods": "no-kill/k[=] oom-kill-step[=] stepmgr wait-all-nodes=",
    "there is nothing more to show": "verbose/v",
}

_REFUSED = {
    "the job could run past it; use --time": "deadline=",
    "all of a job's nodes are alike; use --constraint": "batch=",
    "the job has one container, which its profile describes": """
        container-entrypoint container-save= container-unshare=
    """,
    "they would not be counted; request an extended resource in the template": "licenses/L= resources=",
    "the job goes to one cluster, that of the kubeconfig's context": "cluster-constraint= clusters/M=",
    "tasks are laid out in blocks": "distribution/m=",
    "no data would be staged; mount a volume": "bb= bbf=",
    "the container comes from --image or the template": "container= container-id= runtime=",
    "the template's securityContext sets who runs the job": "context= gid= uid=",
    "name the variables in --export": "export-file=",
    "name the nodes in --nodelist": "nodefile/F=",
    "sockets are not known; use --gpus-per-node": "gpus-per-socket=",
    "use --cpus-per-task and --gpus-per-task": "tres-per-task=",
    "no ports would be reserved; each pod has an address of its own": "resv-ports[=]",
    "every job runs a script in pods": "external",
    "it asks about sbatch, and is no part of a job": "autocomplete= help/h usage version/V",
}

# With these values a refused option asks for nothing but what happens anyway. Each is a regular expression.
HARMLESS = {"distribution": r"(block|\*)(:[a-z*]+){0,2}(,(no)?pack)?"}

# Slurm reads these before it opens the script.
COMMAND_LINE_ONLY = frozenset({"help", "ignore-pbs", "quiet", "usage", "verbose", "version", "wrap"})

_ALIASES = {"cluster": "clusters", "ntasks-per-tres": "ntasks-per-gpu", "tasks-per-node": "ntasks-per-node"}

_PLAINLY_NAMED_VARIABLES = """
    account acctg-freq batch cluster-constraint clusters consolidate-segments constraint container container-id
    core-spec cpus-per-gpu delay-boot distribution error exclusive export get-user-env gpu-bind gpu-freq gpus
    gpus-per-node gpus-per-socket gpus-per-task gres gres-flags hint ignore-pbs input job-name mem-bind mem-per-cpu
    mem-per-gpu network no-kill no-requeue open-mode output overcommit partition power profile qos requeue
    reservation runtime signal spread-job spread-segments thread-spec threads-per-core tres-bind tres-per-task
    use-min-nodes wait wait-all-nodes wckey
"""

VARIABLES = {
    "SBATCH_ARRAY_INX": "array",
    "SBATCH_BURST_BUFFER": "bb",
    "SBATCH_CPU_FREQ_REQ": "cpu-freq",
    "SBATCH_DEBUG": "verbose",
    "SBATCH_MEM_PER_NODE": "mem",
    "SBATCH_REQ_SWITCH": "switches",
    "SBATCH_SEGMENT_SIZE": "segment",
    "SBATCH_TIMELIMIT": "time",
    "SBATCH_WAIT4SWITCH": "switches",
    "SLURM_CLUSTERS": "clusters",
    "SLURM_HINT": "hint",
} | {f"SBATCH_{name.upper().replace('-', '_')}": name for name in _PLAINLY_NAMED_VARIABLES.split()}


def _option(written: str, support: Support, reason: str) -> Option:
    spelling = written.rstrip("[=]")
    name, _, letter = spelling.partition("/")
    return Option(name, letter, Takes(written.removeprefix(spelling)), support, reason)


_TABLES = {Support.IMPLEMENTED: {"": _IMPLEMENTED}, Support.NOTED: _NOTED, Support.REFUSED: _REFUSED}
OPTIONS = tuple(
    _option(written, support, reason)
    for support, table in _TABLES.items()
    for reason, group in table.items()
    for written in group.split()
)
BY_LETTER = {option.letter: option for option in OPTIONS if option.letter}
BY_NAME = {option.name: option for option in OPTIONS}
BY_NAME |= {alias: BY_NAME[name] for alias, name in _ALIASES.items()}
