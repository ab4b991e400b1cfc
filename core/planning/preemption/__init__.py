"""Making room for a candidate that does not fit, and holding it meanwhile."""
