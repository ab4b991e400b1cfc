"""Decodes Kubernetes JSON into the model. Start at `decoder.py`. Structs that derive from `Wire` mirror the JSON."""
