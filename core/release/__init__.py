"""Plans `moorage release`: what must be undone for a cluster to do without Moorage, worked out from its objects."""
