"""The lists of queues, workloads and nodes at one moment."""
