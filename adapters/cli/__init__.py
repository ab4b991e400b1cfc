"""The `moorage` command, which wires everything together."""
