"""The implicit GEMMs: the strategies that run on the micro-kernel.

`forward.py` and `weight_grad.py` each build on three files. The *model* says how the operands are read, and what
that costs. The *blocks* cut the problem up for the caches and the threads. The *call* writes both down for the runner.
"""
