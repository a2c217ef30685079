"""`python -m optaxx.demo` trains a small language model. Nothing in here is public."""
