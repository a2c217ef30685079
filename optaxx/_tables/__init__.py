"""The rows of a table: reading, writing, merging and routing them."""
