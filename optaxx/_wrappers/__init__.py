"""Transformations that wrap another, and the functions that read their state."""
