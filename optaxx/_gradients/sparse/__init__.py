"""Reading a table's gradient, as slices, out of an unchanged model's backward pass."""
