"""Loads a kubeconfig or a pod's service account, for both the controller and the commands."""
