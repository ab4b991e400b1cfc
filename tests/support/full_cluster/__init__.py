"""A model of a full Kubernetes cluster, in which the real controller runs on a virtual clock.

The simulator skips `core/control/` and the executor, where refused writes, stalled operators and restarts matter. Here
only the other side is modelled, and it shares no logic with Moorage. `history.py` is the place to start reading.
"""
