"""A cluster that is always full: what each pod costs there, and how much work its evictions destroy.

Run it as `python -m benchmarks.busy`. docs/benchmarks.md has the method and the figures.
"""
