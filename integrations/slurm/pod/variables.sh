# Sets the variables that depend on which pod this is. It is POSIX sh, as an init image may have no other.
# job.sh, beside it, has been read already.

slurm_position=$((JOB_COMPLETION_INDEX / SLURM_JOB_NUM_NODES))
export SLURM_NODEID=$((JOB_COMPLETION_INDEX % SLURM_JOB_NUM_NODES))

# The last element of an array has the array's own id.
slurm_count=0
for slurm_range in $slurm_array; do
    slurm_count=$((slurm_count + ${slurm_range##*:}))
done
export SLURM_JOB_ID=$((slurm_first_id + (slurm_position + 1 < slurm_count ? slurm_position + 1 : 0)))
export SLURM_JOBID="$SLURM_JOB_ID"

# Each range is FIRST:STEP:COUNT.
slurm_left=$slurm_position
for slurm_range in $slurm_array; do
    slurm_step=${slurm_range#*:}
    if [ "$slurm_left" -lt "${slurm_range##*:}" ]; then
        export SLURM_ARRAY_JOB_ID="$slurm_first_id"
        export SLURM_ARRAY_TASK_ID=$((${slurm_range%%:*} + slurm_left * ${slurm_step%:*}))
        break
    fi
    slurm_left=$((slurm_left - ${slurm_range##*:}))
done

slurm_node_name() {
    slurm_name=${SLURM_NODE_NAMES%%@*}$((slurm_position * SLURM_JOB_NUM_NODES + $1))${SLURM_NODE_NAMES#*@}
}
slurm_nodes= slurm_node=0
while [ "$slurm_node" -lt "$SLURM_JOB_NUM_NODES" ]; do
    slurm_node_name "$slurm_node"
    slurm_nodes=${slurm_nodes:+$slurm_nodes,}$slurm_name
    slurm_node=$((slurm_node + 1))
done
slurm_node_name "$SLURM_NODEID"
export SLURMD_NODENAME="$slurm_name" SLURM_JOB_NODELIST="$slurm_nodes" SLURM_NODELIST="$slurm_nodes"
export SLURM_JOB_FIRST_NODE="${slurm_nodes%%,*}" SLURM_SUBMIT_DIR="$PWD" SLURM_SUBMIT_HOST="${slurm_nodes%%[.,]*}"
if [ "$SLURM_NODEID" = 0 ]; then
    export SLURM_JOB_FIRST_NODE_IP="$SLURM_NODE_IP"
fi
