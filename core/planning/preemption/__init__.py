"""The search for victims: the pods that must go for a unit to fit. The unit is then called the preemptor.

- `search.py`: the one search, which preemption, consolidation and reservation share.
- `node_candidates.py`: picks the node on which victims cost least.
- `victims.py`: the interface that says who may be a victim, and the rules of gangs, shields and budgets.
- `fair_share.py`: the victims that priorities and fair shares allow.
- `lost_work.py`: the work that a victim would lose, and when that is worth it.
- `cohort.py`: the victims that Kueue's rules allow.
"""
