"""From Kubernetes JSON to the model."""
