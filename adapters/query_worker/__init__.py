"""The subprocess that answers questions from the log, and its client."""
