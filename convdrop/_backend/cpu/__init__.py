"""The CPU: its backend, and the planner of its convolutions."""

from convdrop._backend.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
