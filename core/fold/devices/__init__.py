"""Folds the objects of Dynamic Resource Allocation (DRA) into the nodes and the pods that the planner sees.

A node's devices are added to its `allocatable`, and a pod's claims to its `requests` and its cost. So quota,
preemption, holds and packing count devices as they count any resource. Those sums are only a bound: the plugin
`resource-claims` checks and picks the devices themselves.

- `pools.py`: a pool's devices, from its slices.
- `inventory.py`: all the pools, what each class stands for, and what each node offers.
- `needs.py`: a pod's claims, and what they cost.
- `claims.py`: who uses each claim.

`../device_updates.py` keeps all that up to date after each event.
"""
