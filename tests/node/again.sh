#!/bin/bash
# Usage: again.sh LOG COMMAND... It runs the command, whose output goes to that log, and runs it again if it dies of a
# data race. The kubelet sometimes does as it starts, and on a real node systemd would restart it.
log=$1
shift
while true; do
    before=$(wc --bytes <"$log")
    "$@"
    status=$?
    tail --bytes="+$((before + 1))" "$log" | grep --quiet 'fatal error: concurrent map' || exit $status
done
