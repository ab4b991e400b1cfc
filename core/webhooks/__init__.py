"""What the webhooks and `moorage annotate` do to a manifest, by way of the plugins. It needs no cluster state."""
