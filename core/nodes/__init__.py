"""The nodes and their pods as arrays, which the planner keeps and plugins read."""
