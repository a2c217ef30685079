"""Other systems' optimizers, step for step, under their own names for the settings."""

from optaxx.recipes._deberta import deberta
from optaxx.recipes._popart import popart

__all__ = ["deberta", "popart"]
