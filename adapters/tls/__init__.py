"""Certificates that each process makes for itself, and publishes to whatever calls it."""
