#!/usr/bin/env bash
if [[ -z ${MOORAGE_SLURM_JOB-} ]]; then
    echo "srun: error: cannot find the job, since MOORAGE_SLURM_JOB has been removed from the environment" >&2
    exit 1
fi
eval "$MOORAGE_SLURM_JOB"
if [[ ${SLURM_AGENT_PYTHON-} ]]; then
    exec "${BASH_SOURCE[0]%/*}/python.sh" srun "$@"
elif [[ ${SLURM_NTASKS-1} == 1 && ${1--} != -* ]]; then
    exec "$@"
fi
echo "srun: error: options or several tasks need python3 (3.8 or later) on the image's PATH" >&2
exit 127
