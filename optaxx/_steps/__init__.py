"""Whole train steps, from a loss and a chain."""
