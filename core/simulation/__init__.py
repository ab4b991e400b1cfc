"""A cluster on a virtual clock, with the real fold and planner."""
