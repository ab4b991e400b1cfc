"""Re-runs a log's workloads under another policy: `TraceReader` extracts a trace, and `TraceRunner` simulates it."""
