"""Stands in for the API server, the kubelets and the clock."""
