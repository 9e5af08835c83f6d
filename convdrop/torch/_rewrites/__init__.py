"""Calls that have no line in the table, and are turned into calls that are routed or exact."""

# Each adds its rewrites to the registry.
from convdrop.torch._rewrites import (  # noqa: F401
    choices,
    copies,
    creation,
    decomposed,
    draws,
    foreach,
    fused,
    indexing,
    sequences,
    spectral,
)
