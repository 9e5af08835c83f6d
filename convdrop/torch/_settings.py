"""What is in force while a call is routed."""

from threading import local
from typing import NamedTuple


class Settings(NamedTuple):
    strict: bool = False
    sample_offset: int = 0
    # Whether the innermost scope began outside the forward of any autograd.Function.
    outside_function: bool = True


class _Routed(local):
    settings = Settings()


# The mode sets this for each call that it routes, since PyTorch hides a mode while it runs.
routed = _Routed()
