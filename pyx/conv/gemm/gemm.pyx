"""Plain matrix products, on kernels/conv/gemm.h. A task is one block of the result, for one group of one sample."""

from libc.stdint cimport int64_t

from convdrop._native cimport conv_step
from convdrop._native.conv_step cimport Operands
from convdrop._native.finish cimport finish_box
from convdrop._native.gemm_kernels cimport (
    GemmBlock, GemmScratch, GemmShape, kMaxGemmHeight, kMaxGemmWidth, kMaxTransposingHeight, kPackRight, kRightInPlace,
    kTransposeInPlace, kTransposingWidth,
)
from convdrop._native.igemm_kernels cimport igemm_kernels
from convdrop._native.kernels cimport Kernels, ceil_div
from convdrop._native.memory cimport whole_lines
from convdrop._native.runtime cimport kernels_for, run_tasks
from convdrop._native.strided cimport kAxes

# For the planner.
PACK_RIGHT, RIGHT_IN_PLACE, TRANSPOSE_IN_PLACE = <int>kPackRight, <int>kRightInPlace, <int>kTransposeInPlace
MAX_HEIGHT, MAX_WIDTH = kMaxGemmHeight, kMaxGemmWidth
MAX_TRANSPOSING_HEIGHT, TRANSPOSING_WIDTH = kMaxTransposingHeight, kTransposingWidth
HEADER_BYTES = whole_lines(sizeof(GemmScratch))


cdef struct Repeat:
    # An axis along which the whole product is repeated.
    int64_t count, left, right, out


cdef struct Cut:
    # `size` rows or columns in `blocks` that are as even as a `multiple` allows.
    int64_t size, blocks, multiple


cdef struct Tiling:
    # The GemmTiling of the planner's gemm.py.
    GemmShape shape
    Repeat samples, groups
    Cut rows, columns
    int64_t panels_bytes, left_bytes, sums_bytes
    bint swaps  # the rows are output channels, and the left operand is the weight or the output's gradient


cdef struct Job:
    const Kernels* kernels
    const Tiling* tiling
    const Operands* operands
    char* scratch
    int64_t worker_bytes, tasks


cdef struct Task:
    GemmBlock block
    int64_t sample, group, row, column


cdef inline int64_t start_of(const Cut* cut, int64_t block) noexcept nogil:
    return min(cut.size, ceil_div(cut.size, cut.multiple) * block // cut.blocks * cut.multiple)


cdef void locate_task(const Job* job, int64_t index, Task* task) noexcept nogil:
    """Neighbours share their block of the right operand where they can."""
    cdef const Tiling* tiling = job.tiling
    cdef const GemmShape* shape = &tiling.shape
    cdef const Operands* operands = job.operands
    cdef GemmBlock* block = &task.block
    cdef int64_t row_block = index % tiling.rows.blocks, column_block = index // tiling.rows.blocks % tiling.columns.blocks
    index //= tiling.rows.blocks * tiling.columns.blocks
    task.sample, task.group = index // tiling.groups.count, index % tiling.groups.count
    task.row, task.column = start_of(&tiling.rows, row_block), start_of(&tiling.columns, column_block)
    block.rows = start_of(&tiling.rows, row_block + 1) - task.row
    block.columns = start_of(&tiling.columns, column_block + 1) - task.column
    block.left, block.right = operands.source, operands.weight
    block.bias_row, block.bias_column = 0, operands.bias_stride
    block.bias = operands.bias + (task.group * tiling.columns.size + task.column) * operands.bias_stride
    if tiling.swaps:
        block.left, block.right = operands.weight, operands.source
        block.bias_row, block.bias_column = operands.bias_stride, 0
        block.bias = operands.bias + (task.group * tiling.rows.size + task.row) * operands.bias_stride
    block.left += task.sample * tiling.samples.left + task.group * tiling.groups.left + task.row * shape.left_row
    block.right += task.sample * tiling.samples.right + task.group * tiling.groups.right + task.column * shape.right_column
    block.out = operands.out + task.sample * tiling.samples.out + task.group * tiling.groups.out
    block.out += task.row * shape.out_row + task.column * shape.out_column


cdef void finish_task(const Job* job, const Task* task) noexcept nogil:
    cdef int64_t[kAxes] start = [0, 0, task.sample, task.row, task.group, task.column]
    cdef int64_t[kAxes] sizes = [1, 1, 1, task.block.rows, 1, task.block.columns]
    if job.tiling.swaps:
        start[3], start[5], sizes[3], sizes[5] = task.column, task.row, task.block.columns, task.block.rows
    finish_box(job.operands.finish, start, sizes, False)


cdef void multiply_task(void* shared, int64_t index, int worker) noexcept nogil:
    cdef const Job* job = <Job*>shared
    cdef Task task, coming
    cdef const GemmBlock* following = NULL
    locate_task(job, index, &task)
    if job.tiling.shape.prefetches and index + 1 < job.tasks:
        locate_task(job, index + 1, &coming)
        following = &coming.block
    igemm_kernels(job.kernels).multiply_block(
        &job.tiling.shape, &task.block, following, <GemmScratch*>(job.scratch + worker * job.worker_bytes)
    )
    if job.operands.finish != NULL:
        finish_task(job, &task)


cdef class Runner(conv_step.Runner):
    """Runs a KernelCall of the planner's gemm.py."""

    cdef Tiling tiling
    cdef const Kernels* kernels
    cdef int64_t worker_bytes
    cdef int workers

    def __init__(self, call):
        self.tiling, self.kernels = call.tiling, kernels_for(call.problem.itemsize)
        self.worker_bytes, self.workers, self.scratch_bytes = call.scratch.per_worker, call.scratch.workers, call.scratch.total

    cdef bint run(self, const Operands* operands, char* scratch) noexcept nogil:
        cdef const Tiling* tiling = &self.tiling
        cdef int64_t tasks = tiling.samples.count * tiling.groups.count * tiling.rows.blocks * tiling.columns.blocks
        cdef Job job = Job(self.kernels, tiling, operands, scratch, self.worker_bytes, tasks)
        cdef GemmScratch* own
        cdef int worker
        for worker in range(self.workers):
            own = <GemmScratch*>(scratch + worker * self.worker_bytes)
            own.packed = NULL
            own.panels = <char*>own + whole_lines(sizeof(GemmScratch))
            own.left = own.panels + tiling.panels_bytes
            own.sums = own.left + tiling.left_bytes
            own.bias = own.sums + tiling.sums_bytes
        run_tasks(multiply_task, &job, tasks, self.workers)
        return True
