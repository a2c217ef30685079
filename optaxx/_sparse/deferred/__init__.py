"""The deferred optimizers, under which idle rows take their steps later."""
