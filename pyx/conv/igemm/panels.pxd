from libc.stdint cimport int64_t

from convdrop._native.igemm_kernels cimport Point, Run
from convdrop._native.kernels cimport Kernels, LaneMask
from convdrop._native.prefetch cimport Prefetch
from convdrop._native.strided cimport Blocked, kAxes


cdef struct Panels:
    # The second operand, packed so that each step of the reduction is one dense row.
    int lanes, width, height
    int64_t group_lanes, out_lanes  # groups in a unit, and output channels in a column
    int64_t source_strides[kAxes]
    Blocked layout[kAxes]
    int64_t header, bytes  # the header is the bias row; no bytes if the operand is read in place
    int64_t plane_stride  # between its lanes, if it is read as planes
    # A unit is one group, or one vector of groups.
    int64_t window_unit, panel_unit, out_unit, out_column, window_step
    int64_t sweep  # panels that a tile of points visits before the next tile starts
    int64_t depth  # steps of the reduction in a cache block
    int64_t longest_run
    bint has_gaps  # that are read, though packing does not write them
    bint slides  # neighbouring points are neighbouring steps, as in a depthwise row


cdef struct Tables:
    Point* points
    Run* runs
    LaneMask* masks
    int64_t point_count, run_count, sliding_row
    Prefetch ahead


cdef inline void add_run(
    const Panels* panels, Tables* tables, int64_t window, int64_t panel, int64_t count, int64_t masks
) noexcept nogil:
    """Appends to the reduction, joining runs that continue each other and cutting those that are too long."""
    cdef int64_t part, panel_step = panels.layout[3].outer
    cdef Run* last = tables.runs + tables.run_count - 1
    if (
        tables.run_count
        and last.count + count <= panels.longest_run
        and masks == last.masks
        and window == last.window + last.count * panels.window_step
        and panel == last.panel + last.count * panel_step
    ):
        last.count += count
        return
    while count > 0:
        part = min(count, panels.longest_run)
        last += 1
        last.window, last.panel, last.count, last.masks = window, panel, part, masks
        tables.run_count += 1
        window, panel, count = window + part * panels.window_step, panel + part * panel_step, count - part


cdef inline void add_points(
    Tables* tables, int64_t window, int64_t window_step, int64_t out, int64_t out_step, int64_t count
) noexcept nogil:
    cdef Point* points = tables.points + tables.point_count
    cdef int64_t index
    for index in range(count):
        points[index].window, points[index].out = window + index * window_step, out + index * out_step
    tables.point_count += count


cdef void add_vectors(const Kernels* kernels, Tables* tables, int64_t window, int64_t out, int64_t count, bint exact) noexcept nogil
cdef void pack_panels(
    const Kernels* kernels, const Panels* panels, char* packed, const char* source, const int64_t* sizes, bint clear
) noexcept nogil
cdef void multiply_panels(
    const Kernels* kernels, const Panels* panels, Tables* tables, const char* window, const char* packed, char* out,
    int64_t groups, int64_t out_channels, bint resume,
) noexcept nogil
