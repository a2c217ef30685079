"""The state classes, and what is known about any optimizer from its state."""
