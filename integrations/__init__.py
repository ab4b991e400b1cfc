"""A package for each outside system, which translates its objects into the model and projects decisions back.

The dialects give a file with one job the same name: `objects.py` has the kinds, `keys.py` the labels and annotations,
`queues.py` the tree, `sharing.py` the shares and who may be evicted, and `status.py` what is written back. `delegate`
is a second plugin, which prepares jobs for the real system.
"""
