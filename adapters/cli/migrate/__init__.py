"""`moorage migrate`."""
