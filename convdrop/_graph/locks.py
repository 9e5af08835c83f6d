"""Locks for the state that threads share."""

import os
from threading import RLock


def fork_safe_lock() -> RLock:
    """A `fork` waits for it, so that the child does not inherit it from a thread that no longer exists.

    It is reentrant, because a signal handler may call in while its own thread holds it.
    """
    lock = RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


# Held while a variable's history or `.grad` is read and then replaced. No code of the user's runs under it.
GRAPH_LOCK = fork_safe_lock()
