"""Applies each event of the log to the cluster state."""
