"""What plugins contribute. Their functions must be pure, subscribers apart: no I/O, clock or randomness."""
