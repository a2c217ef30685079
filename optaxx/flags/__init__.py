"""Other systems' command lines, for your own `argparse` parser."""

from optaxx.flags._control import Control, add_control_arguments, control_from_args
from optaxx.flags._optimizer import add_optimizer_arguments, optimizer_from_args

__all__ = [
    "Control",
    "add_control_arguments",
    "add_optimizer_arguments",
    "control_from_args",
    "optimizer_from_args",
]
