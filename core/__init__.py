"""The model, the fold, the planner and the controller. Only `moorage.core.api` is public."""
