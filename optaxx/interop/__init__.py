"""Optimizer state by name: for checkpoints, and to and from other frameworks."""

from optaxx.interop._api import export_state, import_state

__all__ = ["export_state", "import_state"]
