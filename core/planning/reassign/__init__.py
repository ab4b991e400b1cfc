"""Keeps the topology assignments of admitted jobs usable. Each step is the decision `Reassign`.

watch        which jobs to look at, and the deadline of one that lacks nodes. Start here
repair       holds room at each place whose pod is missing, and moves the places that have failed
delayed      makes the assignment of a job whose nodes came only with its admission checks
stand_ins    the pods that those two search nodes for
"""
