"""Getting a gradient: over microbatches, as a table's rows, or a layer at a time."""
