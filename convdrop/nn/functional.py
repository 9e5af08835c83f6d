"""Stateless operations, with PyTorch's names, argument order and defaults.

Each takes tensors or NumPy arrays. Given only NumPy arrays, it returns one and records no graph.
"""

from convdrop.nn._activation import relu
from convdrop.nn._conv import conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d, conv_transpose3d
from convdrop.nn._dropout import dropout, dropout1d, dropout2d, dropout3d

__all__ = [
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "dropout",
    "dropout1d",
    "dropout2d",
    "dropout3d",
    "relu",
]
