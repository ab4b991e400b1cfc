"""The actions: what can be done for a unit that does not fit, like kube-scheduler's PostFilter.

`cycle.py` gives their order and their one signature.

- `provision.py`: holds quota in a pool that an autoscaler can grow.
- `consolidate.py`: moves running pods to other nodes.
- `preempt.py`: evicts lower priorities, and reclaims what other queues borrowed.
- `reserve.py`: holds capacity for a starved unit as it frees.
- `plugin.py`: runs a plugin's own action.
"""
