"""Reacting to evaluations: lowering the rate, and stopping."""
