"""Answers questions about the cluster from its log, with the controller's own fold and planner."""
