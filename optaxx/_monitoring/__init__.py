"""Watching a run, and reacting to its evaluations."""
