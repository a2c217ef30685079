"""Reading what an optimizer does."""
