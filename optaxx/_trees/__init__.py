"""Trees of weights and gradients: their paths, masks, leaves and norms."""
