"""The scheduling queue: which unit is tried next, and when one that failed is tried again.

The queues that users declare are in `quota/`.

- `scheduling_queue.py`: keeps a unit for all that is pending, and picks the next.
- `unschedulable_pool.py`: the active units, and those that are parked until a change could help them.
- `retry_filter.py`: rules out, in arrays, the parked units that would fail again. `supply.py` has its bounds.
- `expiry.py`: the decisions that time alone brings, such as on time limits.
"""
