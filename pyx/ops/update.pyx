"""A few operators in place on many sets of arrays, as in an optimiser's step: one pass over each, and one parallel loop for all."""

from libc.stdint cimport int64_t
from libc.string cimport memset

from convdrop._native.chain cimport Chain, Link, add_link, kMostLinks, run_chain_along
from convdrop._native.kernels cimport ceil_div
from convdrop._native.runtime cimport run_tasks, workers_for
from convdrop._native.step cimport Step
from convdrop._native.walk cimport (
    Layouts, Walk, add_layout, follow_result, kSlots, positions, read_number, start_layouts, stored, walk_in,
)


cdef enum:
    kTaskElements = 1 << 14


cdef struct Row:
    const Walk* walk
    int64_t first_task


cdef struct Job:
    const Chain* chain
    const Row* rows
    int64_t count
    char** data


cdef void run_share(void* shared, int64_t task, int worker) noexcept nogil:
    cdef const Job* job = <Job*>shared
    cdef int64_t middle, row = 0, end = job.count
    while end - row > 1:
        middle = (row + end) // 2
        row, end = (middle, end) if job.rows[middle].first_task <= task else (row, middle)
    cdef const Walk* walk = job.rows[row].walk
    cdef int64_t first = (task - job.rows[row].first_task) * kTaskElements
    run_chain_along(job.chain, walk, job.data + row * (1 + job.chain.arrays), first, min(first + kTaskElements, positions(walk)))


cdef int read_statements(Chain* chain, tuple statements, int columns, dtype) except -1:
    """A link of this chain may write any column."""
    cdef Link* link
    cdef int slot, column
    cdef dict temporaries = {}
    memset(chain, 0, sizeof(Chain))
    chain.arrays, chain.itemsize, chain.prefetches = columns - 1, dtype.itemsize, len(statements) > 2
    for name, target, operands in statements:
        link = add_link(chain, name, len(operands), dtype)
        for slot, operand in enumerate((target, *operands)):
            if not read_number(&link.operation, slot, operand, dtype):
                column = operand.number
                link.place[slot] = column if column < columns else kSlots + temporaries.setdefault(column, len(temporaries))
    chain.temporaries = len(temporaries)
    return 0


cdef tuple bytes_of(const Layouts* layouts, int slot, int64_t low, int itemsize):
    """From the lowest address to past the highest, given that of the first element."""
    cdef int64_t reach, high = low + itemsize
    cdef int axis
    for axis in range(layouts.rank):
        reach = (layouts.size[axis] - 1) * layouts.stride[axis][slot]
        low, high = low + min(reach, 0), high + max(reach, 0)
    return low, high


cdef class UpdateStep(Step):
    cdef Chain chain
    cdef list walks
    cdef bytearray rows
    cdef Row* table  # in `rows`
    cdef int64_t count, tasks, elements

    cdef int run(self, char** operands, char* scratch) except -1 nogil:
        cdef Job job = Job(&self.chain, self.table, self.count, operands)
        run_tasks(run_share, &job, self.tasks, workers_for(self.elements * self.chain.count, kTaskElements))
        return 0


def prepare(tuple statements, rows):
    """Prepares `Backend.update`, for the addresses that the arrays have now. It declines if any two may overlap."""
    cdef int slot, columns = len(rows[0])
    if len(statements) > kMostLinks or columns > kSlots:
        return None
    cdef UpdateStep step = UpdateStep.__new__(UpdateStep)
    cdef Layouts layouts
    cdef Walk walk
    cdef list extents = []
    read_statements(&step.chain, statements, columns, rows[0][0].dtype)
    step.walks, step.rows = [], bytearray(len(rows) * sizeof(Row))
    step.table = <Row*><char*>step.rows
    for row in rows:
        start_layouts(&layouts, row[0].shape)
        for slot in range(columns):
            add_layout(&layouts, row[slot])
            extents.append(bytes_of(&layouts, slot, row[slot].address, step.chain.itemsize))
        follow_result(&walk, &layouts)
        step.walks.append(stored(&walk))
        step.table[step.count] = Row(walk_in(step.walks[step.count]), step.tasks)
        step.count += 1
        step.tasks += ceil_div(positions(&walk), kTaskElements)
        step.elements += positions(&walk)
    extents.sort()
    for slot in range(1, len(extents)):
        if extents[slot][0] < extents[slot - 1][1]:
            return None
    return step
