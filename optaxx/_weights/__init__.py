"""What is done to the weights besides a step: averaging, pruning and saving them."""
