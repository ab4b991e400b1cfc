"""The cluster state: immutable values that the fold makes and the planner reads."""
