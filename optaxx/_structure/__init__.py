"""Which weights are trained, how, and where their state is kept."""
