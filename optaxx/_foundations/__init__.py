"""What every transformation stands on: checks, trees, masks, norms and states."""
