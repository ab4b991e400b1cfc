"""The nodes and their pods as NumPy arrays, so that a rule can judge all nodes at once.

The planner keeps them as a cache, and plugins read them.

- `table.py`: the nodes, with a row for each.
- `pod_index.py`: the placed pods, indexed by label, affinity term and volume claim.
- `arrays.py`: the read-only view of those two that plugins are given.
"""
