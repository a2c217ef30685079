"""Whole optimizers: chains of rules, with no arithmetic of their own."""
