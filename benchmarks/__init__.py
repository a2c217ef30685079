"""Timings against optax and PyTorch: `python -m benchmarks`."""
