"""The rows of a table: looking them up, and reading, writing, merging and routing them."""
