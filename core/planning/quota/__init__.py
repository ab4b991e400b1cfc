"""The queues that users declare: their tree, what each uses, its limits and fair share, and whose turn it is.

Quota is kept by account, which is a (pool, resource) or a (flavor, resource).

- `queues.py`: keeps the parts below in step, and gives plugins their views.
- `tree.py`: builds the tree from what plugins translate.
- `usage.py`: one queue's usage and demand, and the running pods in victim order.
- `cache.py`: keeps the tree and the usage in step with the state.
- `available.py`: what the limits leave for one unit.
- `fair_share.py`: each queue's fair share, and the order of the queues.
- `entitlement.py`: whether one queue may reclaim from another.
- `holds.py`: applies holds to the node cache, and checks that they still serve.
- `votes.py`: asks the plugins' voters whether a workload may start.
- `enqueue.py`: Volcano's enqueue action.
"""
