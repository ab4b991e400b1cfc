"""Finds nodes for pods, by running the plugins' filters and scorers on the node cache.

- `placer.py`: the entry point, which places a unit or says why it does not fit.
- `request.py`: the pods to place, in classes of interchangeable ones.
- `shapes.py`: which pods are interchangeable.
- `rules.py`: runs the rules for one pod, and caches their answers.
- `gang_search.py`: places a gang, all or nothing.
- `topology.py`: the topology domains to try, in order.
- `parts.py`, `part_search.py`: the groups of pod sets and the slices that need a domain each, and their placing.
- `rank_order.py`: puts neighbouring ranks close together.
- `quota_filter.py`: the quota of pools, as a filter.
- `empty_cluster.py`: whether pods would fit if nothing else ran.
"""
