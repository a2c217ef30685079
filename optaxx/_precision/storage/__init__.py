"""Narrow formats for state and weights, and the noise that rounds them."""
