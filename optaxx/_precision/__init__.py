"""Narrow numbers: half-precision weights and gradients, and compact state."""
