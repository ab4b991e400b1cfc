"""The caches that follow the state directly. They can be thrown away without changing any decision.

- `changes.py`: what changed between two states, which every other cache catches up from.
- `node_cache.py`: the nodes and their pods, on which placements and evictions are tried out.
- `capacity.py`: how much each pool has for the queues to share.
- `deadlines.py`: when jobs must stop, and when gang timeouts end.
- `lazy.py`: a quicker `cached_property`.
"""
