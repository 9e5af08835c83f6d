"""Whole models as Programs: what freezing a native model and a PyTorch one have in common, and the native front end."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from convdrop._freeze.frozen import Frozen


def freeze(model: Callable[..., Any]) -> "Frozen":
    """A copy of a module or function, for inference, that gives the same bits sooner.

    At its first call with each shape, it runs the model once and turns what happened into one program. It takes the
    model's arguments and returns its results. Later changes to the model are not seen.
    """
    # Imported here, since the rest of this package would be a fifth of the time of `import convdrop`.
    from convdrop._freeze.native import FrozenNative, NativeLibrary

    return FrozenNative(NativeLibrary(), model)
