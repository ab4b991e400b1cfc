#!/usr/bin/env bash
# Acts on the job that runs in this container. The script's scontrol calls it, and so do commands outside the job, through
# `pods/exec`. Those have none of the job's variables, so it finds the job's processes in /proc.
#
#   requeue
#   cancel                    End the job for good, and without --signal.
#   script|steps|all SIGNAL   Send a signal, by its number.
#   finish STATUS             End the script, as if it had exited so.
#   started                   Succeed if the script runs.
#   srun ARGUMENT...          Run a step. `relay` says what its standard input must be.
#   terminal FOLDER TERM COMMAND...

here=${BASH_SOURCE[0]%/*}

fail() {
    echo "$1" >&2
    exit 1
}

# Sets parent and session from a folder of /proc. The program's name comes before them, and may have spaces.
read_stat() {
    local stat
    IFS= read -r -d '' stat <"$1/stat"
    set -- ${stat##*) }
    parent=$2 session=$4
}

# Its subshells have the same command line, but only it leads a session.
find_entrypoint() {
    local folder words
    for folder in /proc/[1-9]*; do
        mapfile -d '' -n 2 words <"$folder/cmdline" && [[ ${words[1]-} -ef $here/entrypoint.sh ]] || continue
        read_stat "$folder"
        entrypoint=${folder#/proc/}
        [[ $session != "$entrypoint" || ! -p $folder/fd/9 ]] || return 0
    done 2>/dev/null
    return 1
}

ask() {
    echo "$*" >"/proc/$entrypoint/fd/9" && kill -USR2 "$entrypoint"
}

# Sets `environment` to the variables that the script was started with.
find_script() {
    local folder
    for folder in /proc/[1-9]*; do
        read_stat "$folder"
        [[ $parent == "$entrypoint" ]] && mapfile -d '' environment <"$folder/environ" || continue
        [[ " ${environment[*]} " != *" SLURM_TASK_PID=${folder#/proc/} "* ]] || return 0
    done 2>/dev/null
    return 1
}

enter_job() {
    find_script || fail "the job's script has not started, or has cleared its variables"
    cd -P "/proc/$entrypoint/cwd" || exit
    export -- "${environment[@]}" 2>/dev/null
}

# `pods/exec` carries no signals, and its version 4 cannot close standard input. So each line is i and some input as
# `printf %b` reads it, or e for the end of that, or s and a signal. If the lines end, the caller has gone.
relay() {
    local line
    trap '' PIPE
    while IFS= read -r line; do
        case $line in
        i*) printf %b "${line:1}" ;;
        e) exec >/dev/null ;;
        s*) kill "-${line:1}" $$ ;;
        esac
    done
    kill -TERM $$ && sleep 30 && kill -KILL $$
}

find_entrypoint || fail "the job has not started, or has ended"
case $1 in
requeue)
    . "$here/job.sh"
    ((slurm_requeue)) || fail "Requested operation is presently disabled, as the job has --no-requeue"
    ask requeue
    ;;
cancel)
    [[ -p /proc/$entrypoint/fd/3 ]] || fail "its script has not started"
    ask cancel
    ;;
steps)
    [[ -p /proc/$entrypoint/fd/8 ]] || fail "its script has not started, or its image has no python3, which steps need"
    ask "$@"
    ;;
script | all | finish) ask "$@" ;;
started) find_script ;;
srun)
    enter_job
    exec 6<&0
    exec "$here/srun" "${@:2}" < <(exec <&6 2>/dev/null; relay) 6<&-
    ;;
terminal)
    enter_job
    CDPATH='' cd -- "$2" || exit
    TERM=$3 SLURM_OVERLAP=1 exec "${@:4}"
    ;;
esac
