"""Races Moorage against each scheduler whose programs are given, on that scheduler's own objects.

Run it as `python -m benchmarks.peers`. docs/benchmarks.md has the method and the figures.
"""
