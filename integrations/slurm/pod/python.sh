#!/usr/bin/env bash
# Runs one of the modules beside it, whatever the script has done to its own Python's environment.
# The process takes the module's name, since scripts clean up with `pkill python`.
here=${BASH_SOURCE[0]%/*}
exec "$SLURM_AGENT_PYTHON" -I -S -B -c '
import contextlib, importlib, os, sys
folder, module, *arguments = sys.argv[1:]
with contextlib.suppress(OSError), open("/proc/self/comm", "w") as name:
    name.write("slurm-" + module)
sys.path.append(os.path.dirname(folder))
sys.exit(importlib.import_module(os.path.basename(folder) + "." + module).main(arguments))
' "$here" "$@"
