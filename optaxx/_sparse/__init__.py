"""Optimizers for tables, whose cost follows the batch."""
