"""The input and output of `core.simulation`: manifests and traces in, reports out."""
