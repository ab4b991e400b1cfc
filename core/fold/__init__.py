"""Applies each event of the log to the cluster state. Start at `apply`, in `events.py`.

`indexes.py` keeps the indexes in step with the members, and `jobs/` works out jobs and members. `snapshot.py` saves
and restores a state. `preemption_backoff.py` ends preemption loops. `workload_view.py` reads a workload for reports.
"""
