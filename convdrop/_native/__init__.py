"""The compiled modules of pyx/."""

from importlib.util import find_spec

if find_spec(f"{__name__}.runtime") is None:
    raise ImportError(
        f"convdrop: {__path__[0]} holds no compiled modules, so this is a source tree that has not been built. "
        "Run `pip install -e .` at its root, or start Python in another folder to use an installed copy."
    )
