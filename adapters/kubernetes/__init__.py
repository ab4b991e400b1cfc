"""The API server: its watches, and all writes to it."""
