"""The wrappers that skip a step whose gradient is bad."""
