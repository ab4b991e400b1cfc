"""Answers questions about the cluster from its logged states: listings, explanations, forecasts and history."""
