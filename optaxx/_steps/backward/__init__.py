"""Running the ordinary step in another order, so that it never holds the whole gradient."""
