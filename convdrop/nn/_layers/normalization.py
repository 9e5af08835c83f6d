"""The normalisation layers."""

from typing import Any, ClassVar

from convdrop._backend import StandardFloatMode
from convdrop._core.arguments import count, flag, real
from convdrop._core.dtypes import int64
from convdrop._creation import empty, ones, zeros
from convdrop._functions.operands import as_tensor
from convdrop._ops.arithmetic import add
from convdrop._ops.inplace import update
from convdrop._tensor import Tensor
from convdrop.nn._functional.normalization import batch_norm, group_norm
from convdrop.nn._layers.base import Layer
from convdrop.nn.parameter import Parameter


class _Normalization(Layer):
    weight: Any
    bias: Any

    def _create(self, channels: int, eps: float, affine: bool, bias: bool, device: Any, dtype: Any) -> None:
        call = type(self).__name__
        self.eps, self.affine = real(call, "eps", eps, 0), flag(call, "affine", affine)
        for name, present in (("weight", affine), ("bias", flag(call, "bias", bias) and affine)):
            self.register_parameter(name, Parameter(empty(channels, device=device, dtype=dtype)) if present else None)

    def reset_parameters(self) -> None:
        """Sets the weight to 1 and the bias to 0."""
        for parameter, value in ((self.weight, 1), (self.bias, 0)):
            if parameter is not None:
                parameter.detach().fill_(value)


class _BatchNorm(_Normalization):
    _ranks: ClassVar[tuple[int, ...]]

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__()
        call = type(self).__name__
        self.num_features = count(call, "num_features", num_features)
        self.momentum = None if momentum is None else real(call, "momentum", momentum)
        self.track_running_stats = tracks = flag(call, "track_running_stats", track_running_stats)
        self._create(num_features, eps, affine, bias, device, dtype)
        self.register_buffer("running_mean", zeros(num_features, device=device, dtype=dtype) if tracks else None)
        self.register_buffer("running_var", ones(num_features, device=device, dtype=dtype) if tracks else None)
        self.register_buffer("num_batches_tracked", zeros((), device=device, dtype=int64) if tracks else None)
        self.reset_parameters()

    def reset_running_stats(self) -> None:
        """Forgets the batches seen."""
        for buffer, value in ((self.running_mean, 0), (self.running_var, 1), (self.num_batches_tracked, 0)):
            if buffer is not None:
                buffer.fill_(value)

    def reset_parameters(self) -> None:
        """Sets the weight to 1 and the bias to 0, and forgets the batches seen."""
        super().reset_parameters()
        self.reset_running_stats()

    def _respell(self, state: dict[str, Any], prefix: str) -> None:
        if self.num_batches_tracked is not None and f"{prefix}running_mean" in state:
            state.setdefault(f"{prefix}num_batches_tracked", self.num_batches_tracked)

    def forward(self, input: Tensor) -> Tensor:
        call = type(self).__name__
        if as_tensor(call, "input", input).ndim not in self._ranks:
            raise ValueError(
                f"{call}: input {input.shape} must have {' or '.join(map(str, self._ranks))} axes: (N, C, ...)."
            )
        uses_running = self.track_running_stats or not self.training
        mean, variance = (self.running_mean, self.running_var) if uses_running else (None, None)
        updates, momentum = self.training and mean is not None, self.momentum
        if momentum is None:
            with StandardFloatMode():
                momentum = 1 / (self.num_batches_tracked.item() + 1) if updates else 0
        result = batch_norm(
            input, mean, variance, self.weight, self.bias, self.training or mean is None, momentum, self.eps
        )
        if updates:
            # `add_` would spend longer on promotion than the whole normalisation does on its checks.
            update(call, add, self.num_batches_tracked, 1)
        return result


class BatchNorm1d(_BatchNorm):
    """`functional.batch_norm` of (N, C) or (N, C, L). With `momentum=None`, all batches count equally."""

    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    """`functional.batch_norm` of (N, C, H, W)."""

    _ranks = (4,)


class BatchNorm3d(_BatchNorm):
    """`functional.batch_norm` of (N, C, D, H, W)."""

    _ranks = (5,)


class GroupNorm(_Normalization):
    """`functional.group_norm`."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.num_groups = count("GroupNorm", "num_groups", num_groups, 1)
        self.num_channels = count("GroupNorm", "num_channels", num_channels)
        if num_channels % num_groups:
            raise ValueError(f"GroupNorm: num_groups={num_groups} must divide num_channels={num_channels}.")
        self._create(num_channels, eps, affine, bias, device, dtype)
        self.reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        return group_norm(input, self.num_groups, self.weight, self.bias, self.eps)
