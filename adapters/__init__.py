"""All that touches the outside world. Only `moorage.adapters.testing` is public."""
