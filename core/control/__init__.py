"""The loop that joins the cluster, the log and the planner."""
