"""Dropout on any strides, and the other draws from the same Philox stream."""

from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.stdlib cimport llabs

from convdrop._native.kernels cimport Kernels, Loop, ceil_div
from convdrop._native.random_kernels cimport PhiloxStream, random_kernels
from convdrop._native.runtime cimport kernels_for, run_tasks, workers_for
from convdrop._native.step cimport Step
from convdrop._native.strided cimport Cursor, Nest, add_loop, advance, copy_nest, kMaxRank, order_by, pad_loops, read_nest, seek, volume
from convdrop._native.sync cimport thread_scratch


cdef enum:
    kTileWords = 4096
    kRunElements = 16384
    kShortestRun = 512  # shorter dense rows go through tiles
    kTileRows = 32  # along the `across` loop, where that is not the first


cdef struct Job:
    const Kernels* kernels
    const Kernels* word_kernels
    PhiloxStream stream
    Nest nest  # in row-major order; operand 0 is the output and operand 1 the input
    int64_t tile[kMaxRank]
    int across  # the loop that is innermost in memory
    bint dense
    uint64_t first
    char* out
    const char* source


cdef struct TileWords:
    uint32_t drawn[kTileWords]
    uint32_t ordered[kTileWords]


cdef void drop_tile(const Job* job, Nest* tile, uint64_t first, char* out, const char* source) noexcept nogil:
    """Draws a tile's words in logical order, transposes them into memory order, and selects."""
    cdef TileWords* scratch = thread_scratch[TileWords]()
    cdef const char* words = <const char*>scratch.drawn
    cdef Nest reorder
    cdef Cursor cursor
    cdef Loop* loop
    cdef int64_t row, rows, columns = 1, row_distance = 1, stride = 4
    cdef int level
    for level in range(tile.depth):
        tile.loops[level].stride[2] = stride
        stride *= tile.loops[level].size
        if level < job.across:
            columns *= tile.loops[level].size
            row_distance *= job.nest.loops[level].size
    rows = stride // 4 // columns
    if columns == row_distance:
        rows, columns = 1, rows * columns
    for row in range(rows):
        random_kernels(job.kernels).random_words(scratch.drawn + row * columns, first + row * row_distance, columns, &job.stream)

    order_by(tile, 0)
    if job.across:
        reorder.depth, stride = 0, 4
        for level in range(tile.depth):
            loop = &tile.loops[level]
            add_loop(&reorder, loop.size, stride, loop.stride[2], 0)
            loop.stride[2] = stride
            stride *= loop.size
        copy_nest(job.word_kernels, &reorder, <char*>scratch.ordered, words, False)
        words = <const char*>scratch.ordered
        order_by(tile, 0)
    pad_loops(tile)
    seek(tile, 0, &cursor)
    while True:
        random_kernels(job.kernels).dropout_select(
            out + cursor.offset[0], source + cursor.offset[1], words + cursor.offset[2], tile.loops, &job.stream
        )
        if not advance(tile, 3, &cursor):
            return


cdef void drop(void* shared, int64_t task, int worker) noexcept nogil:
    cdef Job* job = <Job*>shared
    cdef Nest tile
    cdef const Loop* loop
    cdef char* out = job.out
    cdef const char* source = job.source
    cdef uint64_t first = job.first
    cdef int64_t start, tiles, distance = 1
    cdef int64_t index[kMaxRank]
    cdef int level, step
    # Neighbouring tasks are neighbours in memory.
    for step in range(job.nest.depth):
        level = job.across if step == 0 else step - (step <= job.across)
        tiles = ceil_div(job.nest.loops[level].size, job.tile[level])
        index[level], task = task % tiles, task // tiles
    tile.depth = job.nest.depth
    for level in range(tile.depth):
        loop, start = &job.nest.loops[level], index[level] * job.tile[level]
        tile.loops[level] = loop[0]
        tile.loops[level].size = min(job.tile[level], loop.size - start)
        out += start * loop.stride[0]
        source += start * loop.stride[1]
        first += start * distance
        distance *= loop.size
    if job.dense:
        random_kernels(job.kernels).dropout_run(out, source, first, tile.loops[0].size, &job.stream)
    else:
        drop_tile(job, &tile, first, out, source)


cdef int64_t choose_tile(Job* job) noexcept nogil:
    """A tile is some rows of the `across` loop, each a consecutive range of the stream. Returns how many there are."""
    cdef const Loop* loops = job.nest.loops
    cdef int64_t itemsize = job.kernels.itemsize, tasks = 1, capacity, used = 1
    cdef int level
    cdef bint whole = True
    job.across = 0
    for level in range(job.nest.depth):
        if llabs(loops[level].stride[0]) < llabs(loops[job.across].stride[0]):
            job.across = level
    job.dense = loops[0].stride[0] == loops[0].stride[1] == itemsize and (loops[0].size >= kShortestRun or job.nest.depth == 1)
    capacity = min(loops[0].size, kRunElements) if job.dense else kTileWords
    if job.across:
        capacity //= min(loops[job.across].size, kTileRows)
    for level in range(job.nest.depth):
        if level == job.across and level:
            capacity = kTileWords
        job.tile[level] = max(1, min(loops[level].size, capacity // used))
        used *= job.tile[level]
        tasks *= ceil_div(loops[level].size, job.tile[level])
        whole = whole and job.tile[level] == loops[level].size
        if not whole:
            capacity = 0
    return tasks


cdef class DropoutStep(Step):
    """`Backend.dropout`. `out` is either `x` itself or apart from it."""

    cdef Job job
    cdef int64_t tasks

    def __init__(self, out, x, mask):
        cdef Job* job = &self.job
        cdef int itemsize = x.dtype.itemsize
        (seed, call), first, threshold, scale = mask
        job.kernels, job.word_kernels = kernels_for(itemsize), kernels_for(4)
        job.stream.seed, job.stream.call, job.stream.threshold, job.stream.scale, job.first = seed, call, threshold, scale, first
        read_nest(&job.nest, itemsize, x.shape, out.strides, x.strides, x.strides)
        pad_loops(&job.nest)
        job.nest.depth = max(job.nest.depth, 1)
        self.tasks = choose_tile(job) if volume(&job.nest) else 0

    cdef int run(self, char** operands, char* scratch) except -1 nogil:
        cdef Job job = self.job
        job.out, job.source = operands[0], operands[1]
        run_tasks(drop, &job, self.tasks, workers_for(volume(&job.nest), kRunElements))
        return 0


cdef struct DrawJob:
    const Kernels* kernels
    PhiloxStream stream
    bint normal
    char* out
    int64_t count


cdef void draw_run(void* shared, int64_t task, int worker) noexcept nogil:
    cdef DrawJob* job = <DrawJob*>shared
    cdef int64_t first = task * kTileWords
    random_kernels(job.kernels).draw(job.out, first, min(kTileWords, job.count - first), job.normal, &job.stream)


cdef class DrawStep(Step):
    """`Backend.draw`."""

    cdef DrawJob job

    def __init__(self, out, draw, bint normal):
        cdef int64_t size
        self.job.kernels, self.job.normal, self.job.count = kernels_for(out.dtype.itemsize), normal, 1
        self.job.stream.seed, self.job.stream.call = draw
        for size in out.shape:
            self.job.count *= size

    cdef int run(self, char** operands, char* scratch) except -1 nogil:
        cdef DrawJob job = self.job
        job.out = operands[0]
        run_tasks(draw_run, &job, ceil_div(job.count, kTileWords), workers_for(job.count, kTileWords))
        return 0


def philox(uint64_t seed, uint64_t call, uint64_t block):
    """One block's four words, from the active instruction set."""
    cdef uint32_t words[4]
    cdef PhiloxStream stream = PhiloxStream(seed, call, 0, 0)
    random_kernels(kernels_for(4)).random_block(words, block, &stream)
    return words
