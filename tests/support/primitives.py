"""Watches or switches off the CPU's optional primitives, so that a test can compare them with their compositions."""

from contextlib import contextmanager
from unittest import mock

from convdrop._backend import HOST


def declined(*names):
    """A block in which these primitives decline every call."""
    return mock.patch.multiple(HOST, **dict.fromkeys(names, lambda *arguments: False))


@contextmanager
def watched(*names):
    """Gives a list for each primitive, of whether it took each of the block's calls."""
    answers = {name: [] for name in names}

    def watcher(name, primitive):
        def call(*arguments):
            answers[name].append(primitive(*arguments))
            return answers[name][-1]

        return call

    with mock.patch.multiple(HOST, **{name: watcher(name, getattr(HOST, name)) for name in names}):
        yield answers
