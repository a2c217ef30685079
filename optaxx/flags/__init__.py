"""Other systems' command lines, for your own `argparse` parser."""

from optaxx.flags._optimizer import add_optimizer_arguments, optimizer_from_args

__all__ = ["add_optimizer_arguments", "optimizer_from_args"]
