"""Prepared CUDA launches, and the way in which a device's primitives find and run theirs.

The driver is called through addresses that `bind` is given, so this builds without the CUDA toolkit.
"""

cimport cython
from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport qsort
from libc.string cimport memcpy, memset

from convdrop._native.cache cimport find
from convdrop._native.device_memory cimport Allocation, StreamPool
from convdrop._native.memory cimport Buffer, allocate
from convdrop._native.primitive cimport active_trace


cdef enum:
    kMostWords = 512  # the 4 KB of parameters that every driver takes
    kMostOnStack = 32


# CUDA_KERNEL_NODE_PARAMS_v2 of cuda.h.
cdef struct KernelNode:
    void* function
    unsigned grid[3]
    unsigned block[3]
    unsigned shared_bytes
    void** arguments
    void** extra
    void* kernel
    void* context


cdef struct Driver:
    int (*get_context)(void**) noexcept nogil
    int (*push_context)(void*) noexcept nogil
    int (*pop_context)(void**) noexcept nogil
    int (*launch)(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*, void**, void**) noexcept nogil
    int (*create_graph)(void**, unsigned) noexcept nogil
    int (*add_node)(void**, void*, void**, size_t, KernelNode*) noexcept nogil
    int (*instantiate)(void**, void*, unsigned long long) noexcept nogil
    int (*update_node)(void*, void*, KernelNode*) noexcept nogil
    int (*launch_graph)(void*, void*) noexcept nogil
    int (*destroy_executable)(void*) noexcept nogil
    int (*destroy_graph)(void*) noexcept nogil


DRIVER_CALLS = (
    "cuCtxGetCurrent", "cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2", "cuLaunchKernel", "cuGraphCreate", "cuGraphAddKernelNode_v2",
    "cuGraphInstantiateWithFlags", "cuGraphExecKernelNodeSetParams_v2", "cuGraphLaunch", "cuGraphExecDestroy", "cuGraphDestroy",
)

cdef Driver driver
cdef bint is_bound = False


def bind(addresses):
    """Takes the addresses of DRIVER_CALLS, or None in the child of a fork, which must not call the driver."""
    global is_bound
    is_bound = addresses is not None
    for index, address in enumerate(addresses or ()):
        (<size_t*>&driver)[<int>index] = address


# A word of a launch's parameters that is one of the run's values, plus an offset.
cdef struct Patch:
    int64_t word, slot, offset


cdef struct Launch:
    void* function
    unsigned blocks, threads
    size_t size
    uint64_t* parameters  # the first block's number, and then the kernel's struct
    Patch* patches
    int64_t patch_count
    void* node
    uint64_t* in_graph  # the parameters that the node has now


cdef struct Extent:
    int64_t low, high, slot, is_written


cdef int by_start(const void* a, const void* b) noexcept nogil:
    return ((<Extent*>a).low > (<Extent*>b).low) - ((<Extent*>a).low < (<Extent*>b).low)


cdef bint patched(const Launch* launch, uint64_t* parameters, const uint64_t* values) noexcept nogil:
    """Writes the run's values into `parameters`, and says whether that changed them."""
    cdef const Patch* patch
    cdef int64_t index
    cdef uint64_t value
    cdef bint is_changed = False
    for index in range(launch.patch_count):
        patch = &launch.patches[index]
        value = values[patch.slot] + patch.offset
        is_changed |= parameters[patch.word] != value
        parameters[patch.word] = value
    return is_changed


cdef int start(const Launch* launch, const uint64_t* values, void* stream) noexcept nogil:
    cdef uint64_t parameters[kMostWords]
    cdef size_t size = launch.size
    # CU_LAUNCH_PARAM_BUFFER_POINTER, CU_LAUNCH_PARAM_BUFFER_SIZE and CU_LAUNCH_PARAM_END
    cdef void* extra[5]
    extra[0], extra[1], extra[2], extra[3], extra[4] = <void*>1, parameters, <void*>2, &size, NULL
    memcpy(parameters, launch.parameters, size)
    patched(launch, parameters, values)
    return driver.launch(launch.function, launch.blocks, 1, 1, launch.threads, 1, 1, 0, stream, NULL, extra)


cdef void describe(const Launch* launch, KernelNode* node, void** arguments) noexcept nogil:
    memset(node, 0, sizeof(KernelNode))
    arguments[0], arguments[1] = launch.in_graph, launch.in_graph + 1
    node.function, node.arguments, node.grid[0], node.block[0] = launch.function, arguments, launch.blocks, launch.threads
    node.grid[1] = node.grid[2] = node.block[1] = node.block[2] = 1


@cython.no_gc_clear
cdef class Launches:
    """Kernels that run in order. Each is (function, blocks, threads, parameters, patches), as in `Launch`.

    A run is given `value_count` values: addresses, and floats. Slot -1 is its scratch. `queue` has a `pool`, a `context`
    with a `handle`, and `fail(call, status)`. A run declines if a written one of `extents` overlaps another.
    With `replays`, runs after the first go through a CUDA graph, whose nodes are only touched if their values change.
    """

    cdef object queue
    cdef StreamPool pool
    cdef void* context
    cdef Buffer tables
    cdef Launch* launches
    cdef Extent* extents
    cdef int64_t extent_count, value_count
    cdef readonly int64_t count, scratch_bytes
    cdef bint replays, has_run, is_replaying
    cdef void* graph
    cdef void* executable

    def __init__(self, queue, list launches, int64_t value_count, int64_t scratch_bytes, extents=(), bint replays=False):
        cdef int64_t size = len(launches) * sizeof(Launch) + len(extents) * sizeof(Extent)
        cdef Launch* launch
        cdef Extent* extent
        cdef Patch* patch
        cdef bytes parameters
        for _, _, _, parameters, patches in launches:
            if len(parameters) > 8 * kMostWords or len(parameters) % 8:
                raise ValueError(f"a kernel's parameters must be up to {kMostWords} whole words, not {len(parameters)} bytes")
            size += len(parameters) * (1 + replays) + len(patches) * sizeof(Patch)
        self.queue, self.pool, self.context, self.replays = queue, queue.pool, <void*><size_t>queue.context.handle, replays
        self.count, self.extent_count, self.value_count, self.scratch_bytes = len(launches), len(extents), value_count, scratch_bytes
        self.tables = allocate(size)
        self.launches = launch = <Launch*>self.tables.data
        self.extents = extent = <Extent*>(self.launches + self.count)
        for extent.slot, extent.low, extent.high, extent.is_written in extents:
            extent += 1
        cdef char* free = <char*>extent
        for function, launch.blocks, launch.threads, parameters, patches in launches:
            launch.function, launch.size, launch.patch_count = <void*><size_t>function, len(parameters), len(patches)
            launch.parameters = <uint64_t*>memcpy(free, <char*>parameters, launch.size)
            launch.in_graph = <uint64_t*>memcpy(free + launch.size * replays, <char*>parameters, launch.size)
            launch.patches = patch = <Patch*>(free + launch.size * (1 + replays))
            for patch.word, patch.slot, patch.offset in patches:
                patch += 1
            free = <char*>patch
            launch += 1

    def __dealloc__(self):
        # The driver frees a graph that is still running once it has finished.
        if is_bound and self.executable:
            driver.destroy_executable(self.executable)
        if is_bound and self.graph:
            driver.destroy_graph(self.graph)

    def __sizeof__(self):
        return type(self).__basicsize__ + self.tables.capacity

    def __call__(self, *values):
        return self.run(values, None)

    def stepwise(self, values, before):
        """Calls `before(index)` ahead of each launch, and once more after the last."""
        self.run(values, before)

    cdef bint overlaps(self, const uint64_t* values) except -1:
        cdef Buffer memory = allocate(self.extent_count * sizeof(Extent))
        cdef Extent* placed = <Extent*>memory.data
        cdef int64_t index, used_until = 0, written_until = 0
        for index in range(self.extent_count):
            placed[index] = self.extents[index]
            placed[index].low += values[placed[index].slot]
            placed[index].high += values[placed[index].slot]
        qsort(placed, self.extent_count, sizeof(Extent), by_start)
        for index in range(self.extent_count):
            if placed[index].low < (used_until if placed[index].is_written else written_until):
                return True
            used_until = max(used_until, placed[index].high)
            if placed[index].is_written:
                written_until = max(written_until, placed[index].high)
        return False

    cdef bint run(self, given, before) except -1:
        cdef uint64_t on_stack[kMostOnStack]
        cdef uint64_t* values = on_stack + 1
        cdef Buffer memory
        cdef double real
        cdef int64_t index = 0
        if not is_bound:
            self.queue.fail("a launch", 0)
        if len(given) != self.value_count:
            raise TypeError(f"the launches take {self.value_count} values, not {len(given)}")
        if self.value_count >= kMostOnStack:
            memory = allocate((1 + self.value_count) * sizeof(uint64_t))
            values = <uint64_t*>memory.data + 1
        for value in given:
            if isinstance(value, float):
                real = value
                memcpy(&values[index], &real, sizeof(real))
            else:
                values[index] = value
            index += 1
        if self.extent_count and self.overlaps(values):
            return False
        cdef size_t stream = self.pool.stream()
        cdef Allocation scratch
        if self.scratch_bytes:
            scratch = self.pool.take(self.scratch_bytes, stream)
            values[-1] = scratch.address
        cdef void* outer = NULL
        self.check("cuCtxGetCurrent", driver.get_context(&outer))
        if outer != self.context:
            self.check("cuCtxPushCurrent", driver.push_context(self.context))
        try:
            if before is not None:
                for index in range(self.count):
                    before(index)
                    self.check("cuLaunchKernel", start(&self.launches[index], values, <void*>stream))
                before(self.count)
            elif not (self.replays and self.has_run and not self.is_replaying and self.replay(values, <void*>stream)):
                self.start_all(values, <void*>stream)
        finally:
            if outer != self.context:
                driver.pop_context(&outer)
        return True

    cdef inline int check(self, str call, int status) except -1:
        if status:
            self.queue.fail(call, status)
        return 0

    cdef int start_all(self, const uint64_t* values, void* stream) except -1:
        cdef int64_t index = 0
        cdef int status = 0
        # A launch waits while the driver's queue is full.
        with nogil:
            while index < self.count and not status:
                status = start(&self.launches[index], values, stream)
                index += 1
        self.has_run = True
        return self.check("cuLaunchKernel", status)

    cdef bint replay(self, const uint64_t* values, void* stream) except -1:
        """False, for good, if the driver will not make or change the graph. The GIL guards `is_replaying`."""
        cdef int status = 0
        cdef bint is_ready
        self.is_replaying = True
        with nogil:
            is_ready = self.update_graph(values) if self.executable else self.make_graph(values)
            if is_ready:
                status = driver.launch_graph(self.executable, stream)
        self.is_replaying, self.replays = False, is_ready
        self.check("cuGraphLaunch", status)
        return is_ready

    cdef bint make_graph(self, const uint64_t* values) noexcept nogil:
        cdef KernelNode node
        cdef void* arguments[2]
        cdef Launch* launch
        cdef int64_t index
        if driver.create_graph(&self.graph, 0):
            return False
        for index in range(self.count):
            launch = &self.launches[index]
            patched(launch, launch.in_graph, values)
            describe(launch, &node, arguments)
            if driver.add_node(&launch.node, self.graph, &launch[-1].node if index else NULL, index > 0, &node):
                return False
        return not driver.instantiate(&self.executable, self.graph, 0)

    cdef bint update_graph(self, const uint64_t* values) noexcept nogil:
        """Runs of the graph that are already queued keep the parameters that they had."""
        cdef KernelNode node
        cdef void* arguments[2]
        cdef Launch* launch
        cdef int64_t index
        for index in range(self.count):
            launch = &self.launches[index]
            if patched(launch, launch.in_graph, values):
                describe(launch, &node, arguments)
                if driver.update_node(self.executable, launch.node, &node):
                    return False
        return True


cdef int add_arguments(arguments, list key, list values) except -1:
    """Addresses and floats go to `values`, in the order of `symbolic` in convdrop/_backend/cuda/plan.py. The rest is the key."""
    cdef type kind
    for value in arguments:
        kind = type(value)
        if kind is tuple or kind is list:
            key.append(tuple)
            key.append(len(value))
            add_arguments(value, key, values)
        elif value is None or kind is int or kind is str:
            key.append(value)
        elif isinstance(value, float):
            key.append(float)
            values.append(value)
        else:
            address = getattr(value, "address", None)
            if address is None:
                key.append(kind)
                key.append(value)
            else:
                values.append(address)
                key.append(value.shape)
                key.append(value.strides)
                key.append(value.dtype)
                key.append(<size_t>address % 16)
    return 0


cdef class DevicePrimitive:
    """A method of the CUDA backend. `prepare(key, arguments)` gives its launches, or False, and may put them in the cache.

    Addresses and floats are not in the key, but are the launches' values. A trace is shown `twin`, the CPU's primitive,
    which says what is read and written. One without a twin declines while a trace is watching.
    """

    cdef object prepare, twin

    def __init__(self, prepare, twin):
        self.prepare, self.twin = prepare, twin

    def __call__(self, *arguments):
        cdef list parts = [], values = []
        trace = active_trace()
        if trace is not None and self.twin is None:
            return False
        add_arguments(arguments, parts, values)
        cdef tuple key = (self, tuple(parts))
        launches = find(key)
        if launches is None:
            launches = self.prepare(key, arguments)
        if launches is False:
            return False
        if trace is not None:
            trace.record(self.twin, arguments)
        return (<Launches?>launches).run(values, None)
