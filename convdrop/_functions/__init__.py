"""The functions that are both `convdrop.name(x)` and `x.name()`. They check arguments, then call `_ops`.

`Tensor` is assembled from them, so they import it only for their annotations.
"""
