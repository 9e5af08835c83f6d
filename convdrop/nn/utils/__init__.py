"""Gradient clipping and weight normalisation."""

from convdrop.nn.utils import parametrizations
from convdrop.nn.utils._clip import clip_grad_norm_

__all__ = ["clip_grad_norm_", "parametrizations"]
