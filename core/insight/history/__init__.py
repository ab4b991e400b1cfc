"""What has happened, read from the log's records: one workload's history, the stream of events, and usage."""
