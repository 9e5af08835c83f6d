"""The loops around the micro-kernel: a window times a block of packed panels."""

from libc.stdint cimport int64_t
from libc.string cimport memset

from convdrop._native.igemm_kernels cimport Point, Product, igemm_kernels
from convdrop._native.kernels cimport Kernels, ceil_div
from convdrop._native.strided cimport kChannel, pack


cdef void add_vectors(const Kernels* kernels, Tables* tables, int64_t window, int64_t out, int64_t count, bint exact) noexcept nogil:
    """Covers `count` dense elements with points of one vector each.

    If `exact`, the last vector steps back to end with the row, which must hold one.
    Otherwise it runs on, and saves the next row whatever it already covers of that.
    """
    cdef int64_t size = kernels.vector_lanes * kernels.itemsize, end = out + count * kernels.itemsize, shift = window - out
    cdef Point* last = tables.points + tables.point_count - 1
    if not exact and tables.point_count and last.window - last.out == shift:
        out = max(out, last.out + size)
    while out < end:
        last += 1
        last.window, last.out = out + shift, out
        out += size
    if exact:
        last.window, last.out = end - size + shift, end - size
    tables.point_count = last + 1 - tables.points


cdef void pack_panels(
    const Kernels* kernels, const Panels* panels, char* packed, const char* source, const int64_t* sizes, bint clear
) noexcept nogil:
    """`clear` zeroes the lanes that a ragged block leaves unused, so that they cost no time and count as finite."""
    if clear and panels.has_gaps:
        memset(packed, 0, panels.bytes)
    pack(kernels, packed + panels.header, panels.layout, source, panels.source_strides, sizes)


cdef void sweep(const Kernels* kernels, const Panels* panels, Product job, int64_t count) noexcept nogil:
    while count > 0:
        job.repeats = min(count, panels.sweep)
        igemm_kernels(kernels).multiply(&job)
        job.window += job.repeats * job.next_window
        job.panel += job.repeats * job.next_panel
        job.out += job.repeats * job.next_out
        count -= job.repeats


cdef void multiply_block(const Kernels* kernels, const Panels* panels, Product job, int64_t units, int64_t columns) noexcept nogil:
    cdef Product tail
    cdef int64_t whole
    if columns <= panels.width:
        job.width = <int>columns
        job.next_window, job.next_panel, job.next_out = panels.window_unit, panels.panel_unit, panels.out_unit
        sweep(kernels, panels, job, units)
        return
    job.width, whole = panels.width, columns // panels.width
    job.next_window, job.next_panel, job.next_out = 0, panels.layout[kChannel].outer, panels.width * panels.out_column
    for _ in range(units):
        sweep(kernels, panels, job, whole)
        if columns > whole * panels.width:
            tail = job
            tail.width = <int>(columns - whole * panels.width)
            tail.panel += whole * job.next_panel
            tail.out += whole * job.next_out
            sweep(kernels, panels, tail, 1)
        job.window += panels.window_unit
        job.panel += panels.panel_unit
        job.out += panels.out_unit


cdef void multiply_panels(
    const Kernels* kernels, const Panels* panels, Tables* tables, const char* window, const char* packed, char* out,
    int64_t groups, int64_t out_channels, bint resume,
) noexcept nogil:
    """Runs the tables' chains for `groups` groups of `out_channels` output channels, one cache block of the reduction at a time."""
    cdef Product job
    cdef int64_t depth, first = 0, end = 0
    job.lanes, job.window, job.panel, job.out, job.resume = panels.lanes, window, packed, out, resume
    job.points, job.point_count = tables.points, tables.point_count
    job.masks, job.height, job.plane_stride = tables.masks, panels.height, panels.plane_stride
    job.ahead = &tables.ahead if tables.ahead.next != tables.ahead.end else NULL
    job.sliding_row = tables.sliding_row if panels.slides else 0
    job.window_step, job.panel_step, job.out_step = panels.window_step, panels.layout[3].outer, panels.out_column
    while True:
        depth = 0
        while end < tables.run_count and depth + tables.runs[end].count <= panels.depth:
            depth += tables.runs[end].count
            end += 1
        job.runs, job.run_count = tables.runs + first, end - first
        job.biased = panels.header and end == tables.run_count
        multiply_block(kernels, panels, job, ceil_div(groups, panels.group_lanes), ceil_div(out_channels, panels.out_lanes))
        if end == tables.run_count:
            return
        first, job.resume = end, True
