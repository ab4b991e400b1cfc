"""Built-in policy. Each module but `keys` and `vendors` is a plugin, registered as any other is."""
