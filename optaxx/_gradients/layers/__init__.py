"""Stepping a scanned model inside its backward pass."""
