"""Admits jobs on the quota of flavors, before they have pods."""
