"""Importing this fails, with the way out, unless a recent enough PyTorch is installed."""

OLDEST = (2, 13)
_WAY_OUT = 'Install it, or run pip install ".[torch]" in a checkout of convdrop.'

try:
    import torch
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(f"convdrop.torch needs PyTorch. {_WAY_OUT}", name="torch") from None

if tuple(map(int, torch.__version__.split(".")[:2])) < OLDEST:
    raise ImportError(f"convdrop.torch needs PyTorch {OLDEST[0]}.{OLDEST[1]}, not {torch.__version__}. {_WAY_OUT}")
