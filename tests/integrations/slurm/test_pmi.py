"""srun's PMI server, with tasks that speak the protocol as MPICH does."""

import pytest

from moorage.integrations.slurm.pod import pmi

CLIENT = r"""#!/bin/bash
ask() { echo "cmd=$*" >&$PMI_FD; read -r -u $PMI_FD answer; }
ask2() {
    printf '%-6d%s' $((${#1} + 4)) "cmd=$1" >&$PMI_FD
    IFS= read -r -N 6 -u $PMI_FD length; read -r -N $((length)) -u $PMI_FD answer
}
next=$(((PMI_RANK + 1) % ${PMI_SIZE-1}))
"""
VERSION_1 = """
ask init pmi_version=1 pmi_subversion=1
ask get kvsname=$PMI_JOBID key=PMI_process_mapping; mapping=${answer#*value=}
ask put kvsname=$PMI_JOBID key=k$PMI_RANK value=from=$PMI_RANK
ask barrier_in
ask get kvsname=$PMI_JOBID key=k$next; echo "$PMI_RANK $mapping $answer"
ask finalize
"""
VERSION_2 = """
ask init pmi_version=2 pmi_subversion=0
ask2 "fullinit;pmirank=$PMI_RANK;"
ask2 "kvs-get;key=k$next;"; [[ $answer == *found=FALSE* ]] || exit 9
((SLURM_LOCALID)) || ask2 "info-putnodeattr;key=first;value=$PMI_RANK;"
ask2 "info-getnodeattr;key=first;wait=TRUE;"; first=${answer#*value=}
ask2 "kvs-put;key=v$PMI_RANK;value=a;;$PMI_RANK;"
ask2 "kvs-fence;"
ask2 "kvs-get;key=v$next;"; echo "$PMI_RANK $first $answer"
ask2 "finalize;"
"""


def run(job, client, body="srun ./client", options="-N2 -n3"):
    pods = job(body, options)
    (pods.work / "client").write_text(CLIENT + client)
    (pods.work / "client").chmod(0o755)
    return pods.start().wait()[0], pods.log()


def test_ranks_on_two_nodes_share_keys_in_one_program_after_another(job):
    status, log = run(job, VERSION_1 + VERSION_2)
    assert status == 0, log
    assert sorted(log.splitlines()) == [
        "0 (vector,(0,1,2),(1,1,1)) cmd=get_result rc=0 value=from=1",
        "0 0; cmd=kvs-get-response;rc=0;found=TRUE;value=a;;1;",
        "1 (vector,(0,1,2),(1,1,1)) cmd=get_result rc=0 value=from=2",
        "1 0; cmd=kvs-get-response;rc=0;found=TRUE;value=a;;2;",
        "2 (vector,(0,1,2),(1,1,1)) cmd=get_result rc=0 value=from=0",
        "2 2; cmd=kvs-get-response;rc=0;found=TRUE;value=a;;0;",
    ]


@pytest.mark.parametrize(
    ("last_rank", "others", "status", "said"),
    [
        ("ask init; ask abort exitcode=7", "sleep 600", 7, "task 2 aborted"),
        ("ask init; kill -9 $$", "sleep 600", 137, "task 2 ended without MPI_Finalize"),
        ("exit 0", "ask barrier_in", 1, "task 2 has ended, and the MPI program's other ranks wait for it"),
    ],
)
def test_a_step_ends_with_a_rank_that_its_others_need(job, last_rank, others, status, said):
    found, log = run(job, f"if ((PMI_RANK == 2)); then {last_rank}; else ask init; {others}; fi")
    assert (found, said in log) == (status, True), log


def test_only_ranks_are_told_of_pmi_and_kept_from_running_alone(job):
    body = """
        cp client prted
        srun ./client plain; srun --mpi=none ./client none; srun -n1 ./client lone; srun ./prted daemon
        srun -N1 -n2 srun --mpi=none -n1 ./client inner
        srun --version
    """
    log = run(job, "echo $1 ${PMI_FD+served} ${PMIX_MCA_bfrops+guarded}", body)[1]
    assert set(log.splitlines()) == {"plain served guarded", "none", "lone", "daemon", "inner", "slurm 23.11.0"}


def test_a_request_may_come_in_pieces_and_a_thread_gets_its_mark_back():
    sent = []
    server = pmi.Server("7.0", [1], lambda _, data: sent.append(data))
    for byte in b"cmd=init pmi_version=2\n    22cmd=job-getid;thrid=a;":
        server.receive(0, bytes([byte]))
    assert sent[1:] == [b"46    cmd=job-getid-response;thrid=a;rc=0;jobid=7.0;"]


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (b"mcmd=spawn\n", "'spawn', which is not supported"),
        (b"cmd=init pmi_version=2\nrubbish", "not PMI"),
        (b"x" * 70_000, "over 65536 bytes"),
        (b"cmd=init\ncmd=init\n", "a second MPI program"),
    ],
    ids=["spawn", "rubbish", "long", "twice"],
)
def test_what_cannot_be_answered_ends_the_step(data, said):
    with pytest.raises(pmi.ProgramError, match=said):
        pmi.Server("7.0", [2], lambda *_: None).receive(0, data)
