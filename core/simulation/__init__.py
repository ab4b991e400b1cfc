"""A simulated cluster on a virtual clock, run by the real fold and planner. Start at simulation.py."""
