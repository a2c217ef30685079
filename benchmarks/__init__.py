"""Timings against optax and PyTorch: `python -m benchmarks`."""

import os

# Several processes, and PyTorch, share a GPU. JAX reads this when it first looks for devices.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
