"""The pooling layers."""

from typing import Any, ClassVar

from convdrop._tensor import Tensor
from convdrop.nn._functional import pooling
from convdrop.nn._functional.conv import PerAxis
from convdrop.nn._layers.base import Layer


class _MaxPool(Layer):
    _rank: ClassVar[int]

    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__()
        self.kernel_size, self.stride, self.padding = kernel_size, kernel_size if stride is None else stride, padding
        self.dilation, self.return_indices, self.ceil_mode = dilation, return_indices, ceil_mode

    def forward(self, input: Tensor) -> Any:
        window = self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode
        return pooling.max_pool(self._rank, input, self.return_indices, *window)


class _AvgPool(Layer):
    _rank: ClassVar[int]

    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        super().__init__()
        self.kernel_size, self.stride, self.padding = kernel_size, kernel_size if stride is None else stride, padding
        self.ceil_mode, self.count_include_pad, self.divisor_override = ceil_mode, count_include_pad, divisor_override

    def forward(self, input: Tensor) -> Tensor:
        window = self.kernel_size, self.stride, self.padding, 1, self.ceil_mode
        return pooling.avg_pool(self._rank, input, self.count_include_pad, self.divisor_override, *window)


class _AdaptiveAvgPool(Layer):
    _rank: ClassVar[int]

    def __init__(self, output_size: pooling.OutputSize) -> None:
        super().__init__()
        self.output_size = output_size

    def forward(self, input: Tensor) -> Tensor:
        return pooling.adaptive_avg_pool(self._rank, input, self.output_size)


class MaxPool1d(_MaxPool):
    """`functional.max_pool1d`."""

    _rank = 1


class MaxPool2d(_MaxPool):
    """`functional.max_pool2d`."""

    _rank = 2


class MaxPool3d(_MaxPool):
    """`functional.max_pool3d`."""

    _rank = 3


class AvgPool1d(_AvgPool):
    """`functional.avg_pool1d`."""

    _rank = 1


class AvgPool2d(_AvgPool):
    """`functional.avg_pool2d`."""

    _rank = 2


class AvgPool3d(_AvgPool):
    """`functional.avg_pool3d`."""

    _rank = 3


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    """`functional.adaptive_avg_pool1d`."""

    _rank = 1


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    """`functional.adaptive_avg_pool2d`."""

    _rank = 2


class AdaptiveAvgPool3d(_AdaptiveAvgPool):
    """`functional.adaptive_avg_pool3d`."""

    _rank = 3
