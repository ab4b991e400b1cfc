"""Built-in policy. Each module is a plugin, registered as any other is."""
