"""Answers questions about the cluster from its log, with the controller's own fold and planner.

A server gives one of the `questions` to a `Consultant`, which passes it to the `Desk` in another process. That takes
the state of the moment from the `Archive`, and has `listings`, `history` or `foresight` make one of the `answers`.
`rerun` serves `moorage replay --config`, and no server.
"""
