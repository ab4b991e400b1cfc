#!/bin/bash
# The first process in new mount and PID namespaces. It makes the machine read-only there, but for the folders that it is
# given, and then waits for its input to close. When it ends, the kernel kills every other process in the namespaces.
set -euo pipefail
if [ $$ != 1 ]; then
    echo "this must be the first process of a PID namespace" >&2
    exit 1
fi
mount() { command mount --no-mtab "$@"; }

mount --make-rprivate /
# Only the sysctls under net belong to a namespace.
for group in /proc/sys/*; do
    [ "$group" = /proc/sys/net ] || mount --bind "$group" "$group"
done
findmnt --raw --noheadings --output TARGET | sort --unique | while read -r target; do
    target=$(printf %b "$target")
    case $target in
        /proc | /dev/pts) ;;
        # A mount that a later one hides cannot be reached.
        *) if mountpoint --quiet "$target"; then mount --options remount,bind,ro "$target"; fi ;;
    esac
done
for folder; do
    mount --bind "$folder" "$folder"
    mount --options remount,bind,rw "$folder"
done

echo ready
# With this signal ignored, the kernel reaps orphans, such as containerd's shims.
exec env --ignore-signal=CHLD cat
