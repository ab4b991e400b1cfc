#!/usr/bin/env bash
# The container's first process. On a job's first node it runs the script; on the others, only srun's agent.
# Its own variables begin with slurm_, so that none replaces one of the image's.

slurm_here=${BASH_SOURCE[0]%/*}
slurm_linger_seconds=4
slurm_kill_seconds=30
# What is left of the grace period for SIGTERM, when --signal comes first.
slurm_last_seconds=3
# The Job runs a pod again that exits with this. The agent does when the job has lost a node.
slurm_again=199
. "$slurm_here/job.sh"
. "$slurm_here/variables.sh"

fail() {
    echo "slurm: error: $1" >&2
    # Otherwise the other nodes would take this one for lost, and come again.
    [[ -z ${slurm_agent-} ]] || { tell_agent finished; await "$slurm_agent"; }
    exit "${2-1}"
}

# For a job that is interrupted through no fault of its own.
requeue_or_fail() {
    # The pod's status keeps this, and sacct reads it there.
    ((slurm_requeue)) || [[ ! -w /dev/termination-log ]] || echo NODE_FAIL >/dev/termination-log
    exit "$((slurm_requeue ? slurm_again : 1))"
}

# Sets slurm_status. A trap ends a `wait` early.
await() {
    slurm_interrupted=1
    while ((slurm_interrupted)); do
        slurm_interrupted=0
        wait "$1" 2>/dev/null
        slurm_status=$?
        # If a signal comes just as bash reaps the process, bash loses its status and would wait for it for ever.
        if ! kill -0 "$1" 2>/dev/null && [[ $'\n'$(jobs -pr)$'\n' == *$'\n'$1$'\n'* ]]; then
            slurm_status=1
            return
        fi
    done
}

# Waits at most so many seconds for a process, or a group of them, to go.
outlast() {
    local deadline=$((SECONDS + $2))
    while kill -0 -- "$1" 2>/dev/null && ((SECONDS < deadline)); do
        sleep 0.02
    done
}

find_python() {
    local name
    for name in python3 python /opt/conda/bin/python3; do
        if "$name" -I -S -c 'import sys; sys.exit(sys.version_info < (3, 8))' 2>/dev/null; then
            SLURM_AGENT_PYTHON=$(type -P "$name")
            export SLURM_AGENT_PYTHON SLURM_AGENT_NODES=$SLURM_JOB_NODELIST
            return
        fi
    done
    ((SLURM_JOB_NUM_NODES == 1)) || fail "a job of several nodes needs python3 (3.8 or later) on the image's PATH"
}

# A profile may name a folder. Otherwise it has the same path on every node, since the script expands it on the first.
make_tmpdir() {
    local name=slurm-${SLURM_JOB_USER//[^A-Za-z0-9]/_}-$SLURM_JOB_ID folder
    for folder in ${SLURM_TMPDIR:+"$SLURM_TMPDIR"} {/tmp,"${TMPDIR:-/tmp}",/dev/shm}/"$name"; do
        if mkdir -p -m 700 -- "$folder" 2>/dev/null && [[ -w $folder ]]; then
            export SLURM_TMPDIR=$folder
            return
        fi
        [[ -z ${SLURM_TMPDIR-} ]] || fail "cannot write to SLURM_TMPDIR, $folder"
    done
    # Left unset, it would make $SLURM_TMPDIR/* mean /*.
    export SLURM_TMPDIR=/tmp/$name
}

# Snakemake removes the SLURM_ variables before it calls srun, which in Slurm then asks the controller. Here srun runs
# these lines, which bring back what describes the job, but not the defaults for its steps.
describe_job() {
    local name
    for name in "${!SLURM_AGENT_@}" "${!SLURM_JOB_@}" SLURM_{JOBID,NNODES,{CPUS,GPUS}_ON_NODE,GPU_VARIABLE} \
        SLURM_{NODE_IP,RESTART_COUNT,TMPDIR}; do
        # The list of nodes may take most of the 128 KiB that a variable can have.
        [[ ! -v $name || $name == SLURM_JOB_NODELIST ]] || echo "[[ -v $name ]] || export $name=${!name@Q}"
    done
    for name in SLURM_JOB_NODELIST SLURM_NODELIST; do
        echo "[[ -v $name ]] || export $name=\${SLURM_AGENT_NODES-\$SLURM_JOB_FIRST_NODE}"
    done
}

serve() {
    "$slurm_here/python.sh" agent "$slurm_cpus" "$slurm_gpus" "$slurm_notice" 9>&- &
    slurm_agent=$!
    trap 'slurm_interrupted=1; kill "$slurm_agent"' TERM
    await "$slurm_agent"
    ((slurm_status != slurm_again)) || requeue_or_fail
    exit "$slurm_status"
}

start_agent() {
    coproc slurm_pipes { exec "$slurm_here/python.sh" agent "$slurm_cpus" "$slurm_gpus" 0 9>&-; }
    slurm_agent=$!
    exec 7<&"${slurm_pipes[0]}" 8>&"${slurm_pipes[1]}"
    read -r SLURM_AGENT_PORT SLURM_AGENT_TOKEN <&7 || exit 1
    export SLURM_AGENT_PORT SLURM_AGENT_TOKEN
    exec 7<&-
}

tell_agent() {
    [[ -z ${slurm_agent-} ]] || (echo "$1" >&8) 2>/dev/null
}

prepare_file() {
    [[ $1 != ?*/* ]] || mkdir -p -- "${1%/*}" || return
    if ((slurm_append)); then : >>"$1"; else : >"$1"; fi
}

# Opens 3 and 4, which lead both to the files and to the pod's log.
open_output() {
    if ! prepare_file "$slurm_output"; then
        ((slurm_output_is_default)) || fail "cannot write $slurm_output"
        echo "slurm: the output goes only to the pod's log" >&2
        slurm_output=/dev/null
    fi
    exec 3> >(exec tee -a -- "$slurm_output" 8>&-)
    slurm_tees=($!)
    if [[ -z $slurm_error || $slurm_error -ef $slurm_output ]]; then
        exec 4>&3
    else
        prepare_file "$slurm_error" || fail "cannot write $slurm_error"
        exec 4> >(exec tee -a -- "$slurm_error" >&2 3>&- 8>&-)
        slurm_tees+=($!)
    fi
}

run_script() {
    [[ ! -e ${slurm_here%/*}/secret/environment ]] || . "${slurm_here%/*}/secret/environment"
    export SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_GTIDS=0 SLURM_TASK_PID=$BASHPID
    export SLURM_AGENT_SCRIPTS=$slurm_here SLURM_AGENT_BASH_ENV=${BASH_ENV-} BASH_ENV=$slurm_here/bash_env.sh
    MOORAGE_SLURM_JOB=$(describe_job)
    export MOORAGE_SLURM_JOB
    # As functions they outlive a PATH that the script sets anew.
    for slurm_command in srun scontrol sacct sbatch scancel sinfo squeue; do
        [[ -e $slurm_here/$slurm_command ]] || continue
        eval "$slurm_command() { ${slurm_here@Q}/$slurm_command \"\$@\"; }"
        export -f "$slurm_command"
    done
    slurm_start
}

set_alarm() {
    local seconds=$((SLURM_JOB_END_TIME - slurm_alarm_seconds - $(date +%s)))
    sleep "$((seconds > 0 ? seconds : 0))"
    send_alarm
}

send_alarm() {
    if ((slurm_alarm_to_script)); then kill "-$slurm_alarm" "$slurm_script"; else tell_agent "$slurm_alarm"; fi
}

# One of the job's pods is to end, so --signal is due. It comes once: a second could break into the checkpoint.
warn() {
    slurm_interrupted=1
    [[ -z ${slurm_warned-} ]] || return
    slurm_warned=$slurm_again
    ((slurm_alarm)) || return
    if [[ ${slurm_alarm_clock-} ]]; then
        kill -KILL -- "-$slurm_alarm_clock" 2>/dev/null || return
    fi
    send_alarm 2>/dev/null
}

terminate() {
    slurm_interrupted=1
    [[ -z ${slurm_terminated-} ]] || return
    slurm_terminated=1
    kill -TERM -- "-$slurm_script" 2>/dev/null
    set -m
    (sleep "$SLURM_AGENT_KILL_WAIT" && kill -KILL -- "-$slurm_script") 3>&- 4>&- 8>&- >/dev/null 2>&1 &
    slurm_kill_clock=$!
    set +m
}

terminate_after() {
    (($1)) || { terminate; return; }
    set -m
    (sleep "$1" && kill -ALRM $$) 3>&- 4>&- 8>&- >/dev/null 2>&1 &
    slurm_notice_clock=$!
    set +m
}

# SIGTERM would end a script that traps only --signal, so it comes later, though not after the time limit.
warn_and_terminate() {
    local seconds=$slurm_notice left=$((${SLURM_JOB_END_TIME-0} - $(date +%s)))
    ((slurm_seconds == 0 || left >= seconds)) || seconds=$left
    ((seconds > 0)) || { terminate; return; }
    warn
    terminate_after "$seconds"
    ((slurm_alarm_to_script)) || tell_agent "is a step running?"
}

# Takes the status to exit with, whatever the script then returns: a job that was cut short has not succeeded.
cancel() {
    slurm_interrupted=1
    [[ -z ${slurm_cancelled-} ]] || return
    slurm_cancelled=$1
    echo "slurm: error: *** JOB $SLURM_JOB_ID CANCELLED $2 ***" >&4
    if (($1 == slurm_again)); then
        terminate_after "$3"
        (sleep "$slurm_kill_seconds" && kill -KILL -- "-$slurm_script") 3>&- 4>&- 8>&- >/dev/null 2>&1 &
    else
        warn_and_terminate
    fi
}

# As in Slurm, scancel sends no --signal. It also overrides a requeue that is under way.
cancel_for_good() {
    [[ -z ${slurm_for_good-} ]] || return
    slurm_for_good=1 slurm_warned=143 slurm_cancelled=143
    [[ -z ${slurm_alarm_clock-} ]] || kill -KILL -- "-$slurm_alarm_clock"
    echo "slurm: error: *** JOB $SLURM_JOB_ID CANCELLED ***" >&4
    terminate
}

# Does what control.sh has written to the pipe.
obey() {
    local what number
    slurm_interrupted=1
    while read -t 0 -u 9 && read -r -u 9 what number; do
        if [[ $what == requeue && $SLURM_NODEID != 0 ]]; then
            kill -USR2 "${slurm_agent-}"
        elif [[ -z ${slurm_script-} ]]; then
            [[ $what != requeue ]] || requeue_or_fail
            [[ $what != cancel ]] || exit 143
        else
            case $what in
            # The pause lets the scontrol that asked for this return.
            requeue) cancel "$slurm_again" "DUE TO JOB REQUEUE" 2 ;;
            cancel) cancel_for_good ;;
            script) kill "-$number" "$slurm_script" ;;
            steps) tell_agent "$number" ;;
            all) signal_all "$number" ;;
            finish) slurm_finished=$number && terminate ;;
            esac
        fi
    done 2>/dev/null
}

# srun is in the script's group. It passes on some signals to its tasks, which must not get them twice.
signal_all() {
    [[ " HUP INT QUIT TERM USR1 USR2 " == *" $(kill -l "$1") "* ]] || tell_agent "$1"
    kill "-$1" -- "-$slurm_script"
}

trap 'exit 143' TERM
trap requeue_or_fail HUP USR1
trap obey USR2
exec 9<> <(:)
((${SLURM_RESTART_COUNT:-0})) || unset SLURM_RESTART_COUNT
if [[ ${SLURM_ARRAY_TASK_ID-} && -e $slurm_here/cancelled ]]; then
    [[ $'\n'$(<"$slurm_here/cancelled")$'\n' != *$'\n'$SLURM_ARRAY_TASK_ID$'\n'* ]] || fail "it was cancelled" 143
fi
for slurm_tool in date mkdir sleep tee; do
    type -P "$slurm_tool" >/dev/null || fail "the image has no $slurm_tool"
done
export USER=$SLURM_JOB_USER
make_tmpdir
# How long --signal comes before SIGTERM when a pod is told to end.
slurm_notice=$((SLURM_AGENT_GRACE - slurm_last_seconds))
slurm_notice=$((slurm_notice < slurm_alarm_seconds ? slurm_notice : slurm_alarm_seconds))
slurm_notice=$((slurm_alarm == 0 ? 0 : slurm_notice > 1 ? slurm_notice : 1))
find_python
((SLURM_NODEID == 0)) || serve
[[ -z ${SLURM_AGENT_PYTHON-} ]] || start_agent

# The time limit counts from the bind. The kubelet writes this file straight after that, before it pulls the image.
SLURM_JOB_START_TIME=$(date -r "$slurm_here/job.sh" +%s)
export SLURM_JOB_START_TIME
((slurm_seconds == 0)) || export SLURM_JOB_END_TIME=$((SLURM_JOB_START_TIME + slurm_seconds))
slurm_settings
[[ -z $slurm_chdir ]] || CDPATH='' cd -- "$slurm_chdir" || fail "cannot change to $slurm_chdir"
[[ -r $slurm_input ]] || fail "cannot read $slurm_input"
open_output

# With job control the script has a process group of its own, and ignores no signal.
set -m
run_script <"$slurm_input" >&3 2>&4 3>&- 4>&- 8>&- 9>&- &
slurm_script=$!
if ((slurm_alarm && slurm_seconds)); then
    set_alarm 3>&- 4>&- >/dev/null 2>&1 &
    slurm_alarm_clock=$!
fi
set +m
trap 'cancel 143 "BY KUBERNETES"' TERM
trap 'cancel "$slurm_again" "DUE TO NODE FAILURE" 0' HUP
trap warn USR1
trap terminate ALRM
await "$slurm_script"
if [[ ${slurm_notice_clock-} ]]; then
    outlast "-$slurm_script" "$slurm_linger_seconds"
    terminate
fi

# A filter may have the last of the output. On SIGTERM, tasks may write a checkpoint until the kubelet ends them.
case ${slurm_cancelled-} in
'') outlast "-$slurm_script" "$slurm_linger_seconds" ;;
"$slurm_again") outlast "-$slurm_script" "$slurm_kill_seconds" ;;
*) outlast "-$slurm_script" 86400 ;;
esac
trap '' TERM HUP USR1 USR2 ALRM
slurm_status=${slurm_finished-$slurm_status}
if ((slurm_status == slurm_again)); then
    echo "slurm: exit status $slurm_again would requeue the job, so it is given as 1" >&4
    slurm_status=1
fi
slurm_result=${slurm_cancelled-${slurm_warned-$slurm_status}}
kill -KILL -- "-$slurm_script" ${slurm_alarm_clock+"-$slurm_alarm_clock"} \
    ${slurm_notice_clock+"-$slurm_notice_clock"} ${slurm_kill_clock+"-$slurm_kill_clock"} 2>/dev/null
if [[ ${slurm_agent-} ]]; then
    if [[ ${slurm_for_good-} ]]; then
        # The other nodes succeed. One that failed first would get this pod deleted, with its log.
        tell_agent finished
        await "$slurm_agent"
    elif [[ ${slurm_cancelled-}${slurm_warned-} ]]; then
        kill "$slurm_agent" 2>/dev/null
        await "$slurm_agent"
    else
        tell_agent finished
        await "$slurm_agent"
        if ((slurm_status == slurm_again)); then
            slurm_result=$slurm_again
        elif ((slurm_status > 128 && SLURM_JOB_NUM_NODES > 1)); then
            # The other nodes have left, to be run again. If this one succeeded, they would wait for it in vain.
            echo "slurm: error: the job's agent was killed, which ended the other nodes" >&4
            slurm_result=$((slurm_result ? slurm_result : 1))
        fi
    fi
fi
exec 3>&- 4>&-
for slurm_tee in "${slurm_tees[@]}"; do
    outlast "$slurm_tee" 10
done
((slurm_result != slurm_again)) || requeue_or_fail
exit "$slurm_result"
