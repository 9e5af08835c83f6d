"""Plans gpu/conv/depthwise.cu."""

from convdrop._backend.cuda.common.strided import divisors
from convdrop._backend.cuda.conv.window import GatherWindow
from convdrop._backend.cuda.launch import Launch, over_threads
from convdrop._core.counts import ceil_div


def plan(window: GatherWindow) -> Launch:
    outer, middle, inner = window.axes
    if abs(inner.tap_step) == 1 and inner.point_step <= 2:
        kernel, spacing = f"strip_{3 if inner.most_taps <= 3 else 7}_{inner.point_step}", inner.tap_step
    else:
        kernel, spacing = "strip_1_1", inner.point_step
    channels, strips = window.groups * window.out_channels, ceil_div(inner.points, 4)
    order = (channels, 1) if window.is_channels_last else (1, channels)
    threads = window.batch * channels * window.phases * outer.points * middle.points * strips
    return over_threads(
        "conv/depthwise", kernel, threads, *window.fields(), *divisors(strips, window.out_channels, *order), spacing
    )
