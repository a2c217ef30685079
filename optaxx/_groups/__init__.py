"""Which weights are trained, and by which optimizer."""
