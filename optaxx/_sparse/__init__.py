"""Embedding tables: sparse gradients, and optimizers whose cost follows the batch."""
