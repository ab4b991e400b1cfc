#!/usr/bin/env bash
# Answers for this job, which needs no rights. The rest goes to Moorage's client, if the job has been given that.
here=${BASH_SOURCE[0]%/*}
hosts=${3-${SLURM_JOB_NODELIST-}}

is_this_job() {
    set -- "${1#[Jj]ob[Ii][Dd]=}"
    [[ $1 == "${SLURM_JOB_ID-}" || $1 == "${SLURM_ARRAY_JOB_ID-}_${SLURM_ARRAY_TASK_ID-}" ]]
}

if [[ ${1-} == show && ${2-} == hostname* && $hosts == *[* && ${SLURM_AGENT_PYTHON-} ]]; then
    exec "$here/python.sh" scontrol "$hosts"
elif [[ ${1-} == show && ${2-} == hostname* && $hosts != *[* ]]; then
    printf '%s\n' "${hosts//,/$'\n'}"
elif [[ ${1-} == requeue && $# == 2 ]] && is_this_job "$2"; then
    exec "$here/control.sh" requeue
elif [[ -x ${here%/*}/client/run ]]; then
    exec "${here%/*}/client/run" scontrol "$@"
elif [[ ${1-} == show && ${2-} == job* ]] && is_this_job "${3-$SLURM_JOB_ID}"; then
    printf '%s\n' "JobId=$SLURM_JOB_ID JobName=$SLURM_JOB_NAME" "   JobState=RUNNING NumNodes=$SLURM_JOB_NUM_NODES" \
        "   Restarts=${SLURM_RESTART_COUNT-0}" "   NodeList=$SLURM_JOB_NODELIST" "   BatchHost=$SLURM_JOB_FIRST_NODE"
else
    echo "scontrol: error: this job has only 'show hostnames', which needs python3 for ranges, and 'show job' and" \
        "'requeue' for itself; sbatch --slurm-commands gives it the rest" >&2
    exit 1
fi
