"""The im2col panel: the part of the source that one box of outputs reads, packed with its zero padding.

A full im2col matrix repeats each element once for each tap. A window repeats it only where taps
cannot share entries: a stride splits an axis into one strip for each remainder, and a dilation wider
than the box into one strip for each tap. Any element of the matrix is then at
(its point's offset) + (its tap's place) + (its channel's offset), whatever the source's layout.
"""

from libc.stdint cimport int64_t
from libc.string cimport memset

from convdrop._native.kernels cimport Kernels
from convdrop._native.strided cimport kAxes, kChannel, kGroup, pack


cdef struct WindowCopy:
    const Kernels* kernels
    const Window* window
    int64_t base[4]  # the source position of the box's first step
    int64_t sizes[kAxes]
    int64_t strides[kAxes]


cdef void locate_box(const Window* window, int64_t index, OutputBox* box) noexcept nogil:
    cdef const Axis* axis
    cdef int level
    for level in range(3, -1, -1):
        axis = &window.axes[level]
        box.start[level] = 0
        if axis.boxes > 1:
            box.start[level], index = index % axis.boxes * axis.box, index // axis.boxes
        box.size[level] = min(axis.box, axis.size - box.start[level])


cdef const char* locate_source(const Window* window, const OutputBox* box, const char* source, int64_t* sizes) noexcept nogil:
    """The start and the four `sizes` of the part of the source that a box reads."""
    cdef const Axis* axis
    cdef int64_t first, last, low, high
    cdef int level
    for level in range(4):
        axis = &window.axes[level]
        low, high = tap_offset(axis, 0), tap_offset(axis, axis.taps - 1)
        first = max(0, floor_div(box.start[level], axis.phases) * axis.stride + min(low, high))
        last = floor_div(box.start[level] + box.size[level] - 1, axis.phases) * axis.stride + max(low, high)
        sizes[level] = min(last + 1, axis.source_size) - first
        source += min(first, axis.source_size) * window.source_strides[level]
    return source


cdef void pack_strips(WindowCopy* packing, int level, char* packed, const char* source) noexcept nogil:
    if level == 4:
        pack(packing.kernels, packed, packing.window.layout, source, packing.strides, packing.sizes)
        return
    cdef const Axis* axis = &packing.window.axes[level]
    cdef int64_t strip, position, first, end, stride = packing.window.source_strides[level]
    packing.strides[level] = stride * axis.spacing
    for strip in range(axis.strips):
        position = packing.base[level] + strip_offset(axis, strip)
        first = max(0, -floor_div(position, axis.spacing))
        end = min(axis.length, -floor_div(position - axis.source_size, axis.spacing))
        if first < end:
            packing.sizes[level] = end - first
            pack_strips(
                packing, level + 1,
                packed + strip * axis.strip_bytes + first * axis.entry_bytes, source + (position + first * axis.spacing) * stride,
            )


cdef bint padding_moved(const WindowCopy* packing, Filling* filling) noexcept nogil:
    """Whether the zeros lie elsewhere than in the last window."""
    cdef const Axis* axis
    cdef int64_t low, high, before, after
    cdef int level
    cdef bint moved = filling.box < 0 and packing.window.overread
    for level in range(4):
        axis = &packing.window.axes[level]
        if axis.reads_padding:
            low, high = strip_offset(axis, 0), strip_offset(axis, axis.strips - 1)
            before = max(0, -(packing.base[level] + min(low, high)))
            after = max(0, packing.base[level] + max(low, high) + (axis.length - 1) * axis.spacing + 1 - axis.source_size)
            if filling.box < 0 or before > filling.overhang[2 * level] or after > filling.overhang[2 * level + 1]:
                moved = True
            filling.overhang[2 * level], filling.overhang[2 * level + 1] = before, after
    return moved


cdef const char* fill_window(
    const Kernels* kernels, const Window* window, Filling* filling, char* packed, const char* source,
    const OutputBox* box, int64_t index, int64_t block, int64_t groups, int64_t channels,
) noexcept nogil:
    """The window of box `index` for the block of groups and channels at `source`, packed unless it already is."""
    if filling.box == index and filling.block == block:
        return filling.origin
    cdef WindowCopy packing
    cdef int level
    packing.kernels, packing.window = kernels, window
    for level in range(4):
        packing.base[level] = floor_div(box.start[level], window.axes[level].phases) * window.axes[level].stride
    if window.bytes:
        packing.sizes[kGroup], packing.sizes[kChannel] = groups, channels
        packing.strides[kGroup], packing.strides[kChannel] = window.source_strides[kGroup], window.source_strides[kChannel]
        if padding_moved(&packing, filling):
            memset(packed, 0, window.bytes)
        pack_strips(&packing, 0, packed, source)
        source = packed
    else:
        for level in range(4):
            source += (packing.base[level] + strip_offset(&window.axes[level], 0)) * window.source_strides[level]
    filling.box, filling.block, filling.origin = index, block, source
    return source
