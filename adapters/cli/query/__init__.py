"""The commands that ask a running controller."""
