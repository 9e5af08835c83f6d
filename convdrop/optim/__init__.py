"""Optimisers. Their steps give the same bits everywhere, host scalars included."""

from convdrop.optim import lr_scheduler
from convdrop.optim._adam import Adam, AdamW
from convdrop.optim._optimizer import Optimizer
from convdrop.optim._sgd import SGD

__all__ = ["SGD", "Adam", "AdamW", "Optimizer", "lr_scheduler"]
