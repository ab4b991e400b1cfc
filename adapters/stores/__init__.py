"""The `EventStore` port, which keeps the event log, in SQLite and in PostgreSQL."""
