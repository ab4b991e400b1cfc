"""The planner, which makes every scheduling decision as a pure function of a state and a time.

Read `planner.py` and then `cycle.py` first. A unit is what one cycle schedules: a pod, a gang's minimum, or a job that
wants admission. A hold is capacity or quota that is kept for a unit that cannot start yet.

- `planner.py`: picks what to deal with next, and answers questions.
- `cycle.py`: one scheduling cycle, from validation to the actions.
- `lookahead.py`: places a run of single pods in one step, with the results that a cycle for each would have.
- `context.py`: what a cycle knows of its unit.
- `result.py`: what the stages of a cycle return.
- `unit.py`: splits a workload into units.
- `flavors.py`: assigns flavors to a job that wants admission.
- `diagnosis.py`, `messages.py`: why a unit waits, and the words for that.
- `demand.py`: what a waiting unit needs, as numbers for the retry filter.
- `gang_release.py`: when a gang that stays below its minimum is evicted.
- `overdue.py`: when a pod that cannot finish terminating stops counting.
- `scheduler_cache.py`: all the caches together.
- `queue/`: the order in which units are tried, and when they are tried again.
- `reassign/`: keeps an admitted job's topology assignment usable when nodes fail, or come late.
- `actions/`: what is done for a unit that does not fit.
- `preemption/`: the search for victims.
- `quota/`: the queue tree, its usage, limits and fair shares.
- `placement/`: finds nodes for pods.
- `cache/`: the node cache, and what changed between two states.
"""
