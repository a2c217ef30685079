"""Every pickle of a state names this module, so it must stay, and have every state class."""

from optaxx._state.classes import *  # noqa: F403
