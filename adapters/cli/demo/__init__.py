"""`moorage demo`: a simulated cluster that all the dialects share."""
