"""The six convolution layers."""

from collections.abc import Sequence
from typing import Any, ClassVar

from convdrop._core.arguments import choice, count, flag, integers, per_axis
from convdrop._core.layout import Shape
from convdrop._tensor import Tensor
from convdrop.nn._functional import conv
from convdrop.nn._functional.conv import PerAxis
from convdrop.nn._functional.padding import pad
from convdrop.nn._layers.base import Affine


class _Convolution(Affine):
    _rank: ClassVar[int]

    def _per_axis(self, name: str, value: PerAxis, least: int) -> Shape:
        call = type(self).__name__
        return per_axis(call, name, integers(call, name, value), self._rank, least)

    def _describe(
        self, in_channels: int, out_channels: int, kernel_size: PerAxis, stride: PerAxis, dilation: PerAxis, groups: int
    ) -> None:
        call = type(self).__name__
        self.in_channels = count(call, "in_channels", in_channels)
        self.out_channels = count(call, "out_channels", out_channels)
        self.kernel_size = self._per_axis("kernel_size", kernel_size, 1)
        self.stride = self._per_axis("stride", stride, 1)
        self.dilation, self.groups = self._per_axis("dilation", dilation, 1), count(call, "groups", groups, 1)
        if in_channels % groups or out_channels % groups:
            raise ValueError(
                f"{call}: groups={groups} must divide in_channels={in_channels} and out_channels={out_channels}."
            )

    def _spans(self) -> list[int]:
        return [(taps - 1) * gap + 1 for taps, gap in zip(self.kernel_size, self.dilation, strict=True)]


class _Conv(_Convolution):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis | str = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        call = type(self).__name__
        self._describe(in_channels, out_channels, kernel_size, stride, dilation, groups)
        self.padding_mode = choice(call, "padding_mode", padding_mode, ["zeros", "reflect", "replicate", "circular"])
        self.padding: Shape | str = (
            choice(call, "padding", padding, ["same", "valid"])
            if isinstance(padding, str)
            else self._per_axis("padding", padding, 0)
        )
        if self.padding == "same" and max(self.stride) > 1:
            raise ValueError(f"{call}: padding='same' needs stride 1, not {self.stride}. Pass the padding as integers.")
        shape = (out_channels, in_channels // groups, *self.kernel_size)
        self._create(shape, out_channels if flag(call, "bias", bias) else None, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        padding: Any = self.padding
        if self.padding_mode != "zeros" and padding != "valid":
            totals = [span - 1 for span in self._spans()] if padding == "same" else [2 * side for side in padding]
            widths = [side for total in reversed(totals) for side in (total // 2, total - total // 2)]
            input, padding = pad(input, widths, self.padding_mode), 0
        function = (conv.conv1d, conv.conv2d, conv.conv3d)[self._rank - 1]
        return function(input, self.weight, self.bias, self.stride, padding, self.dilation, self.groups)


class _ConvTranspose(_Convolution):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        output_padding: PerAxis = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: PerAxis = 1,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        call = type(self).__name__
        self._describe(in_channels, out_channels, kernel_size, stride, dilation, groups)
        self.padding_mode = choice(call, "padding_mode", padding_mode, ["zeros"])
        self.padding = self._per_axis("padding", padding, 0)
        self.output_padding = self._per_axis("output_padding", output_padding, 0)
        shape = (in_channels, out_channels // groups, *self.kernel_size)
        self._create(shape, out_channels if flag(call, "bias", bias) else None, device, dtype)

    def _extra_for(self, input: Tensor, output_size: Sequence[int]) -> Shape:
        call = type(self).__name__
        axes = zip(input.shape[-self._rank :], self.stride, self.padding, self._spans(), strict=False)
        least = [(size - 1) * step - 2 * side + span for size, step, side, span in axes]
        wanted = integers(call, "output_size", output_size)
        extra = tuple(size - low for size, low in zip(wanted[-self._rank :], least, strict=False))
        if len(wanted) not in (self._rank, input.ndim) or not all(
            0 <= more < step for more, step in zip(extra, self.stride, strict=False)
        ):
            raise ValueError(
                f"{call}: output_size={wanted} is out of reach. Pass {tuple(least)}, plus less than the stride."
            )
        return extra

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        extra = self.output_padding if output_size is None else self._extra_for(input, output_size)
        function = (conv.conv_transpose1d, conv.conv_transpose2d, conv.conv_transpose3d)[self._rank - 1]
        return function(input, self.weight, self.bias, self.stride, self.padding, extra, self.groups, self.dilation)


class Conv1d(_Conv):
    """`functional.conv1d`."""

    _rank = 1


class Conv2d(_Conv):
    """`functional.conv2d`."""

    _rank = 2


class Conv3d(_Conv):
    """`functional.conv3d`."""

    _rank = 3


class ConvTranspose1d(_ConvTranspose):
    """`functional.conv_transpose1d`."""

    _rank = 1


class ConvTranspose2d(_ConvTranspose):
    """`functional.conv_transpose2d`."""

    _rank = 2


class ConvTranspose3d(_ConvTranspose):
    """`functional.conv_transpose3d`."""

    _rank = 3
