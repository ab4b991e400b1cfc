"""The pure planner and its disposable memo."""
