"""Runs what a log saw arrive once more, under another policy: a reader makes a script, and a stage plays it."""
