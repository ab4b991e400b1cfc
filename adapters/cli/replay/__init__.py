"""`moorage replay`, which reads a log."""
