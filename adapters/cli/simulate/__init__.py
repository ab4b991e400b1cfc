"""`moorage simulate`, which needs no cluster."""
