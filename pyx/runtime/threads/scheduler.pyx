"""Shares a loop's tasks among threads. Each thread claims one task at a time, so the caller can do all that the others do not."""

from libc.stdint cimport int64_t

from convdrop._native.governor cimport Governor
from convdrop._native.kernels cimport FloatMode, enter_standard_mode, set_float_mode
from convdrop._native.sync cimport take_next
from convdrop._native.system cimport nanoseconds, stack_size
from convdrop._native.team cimport keep_team, run_on_pool_or_guests, run_on_team, try_lock, unlock, with_guests
from convdrop._native.torch_pool cimport can_borrow_pool


cdef enum:
    kLeastStack = 32 << 10  # OMP_STACKSIZE may be smaller, and such workers take no tasks


cdef struct Share:
    int64_t next, end
    int64_t rest_of_cache_line[6]


cdef struct ParallelLoop:
    Task task
    void* job
    int workers
    int64_t callers_tasks, callers_time


# One caller at a time has workers, or several Python threads would oversubscribe the cores. The team's lock guards these.
cdef Share shares[kMaxThreads]
cdef Governor governor = Governor()
cdef int64_t workers_tasks = 0
cdef int last_allowed = 0


# For tools that count tasks. While there is a list, loops run on their callers alone.
cdef list noted = None
cdef bint is_noting = False


def note_loops(list loops):
    """Until it is called with None, appends the tasks of each loop of the process, and the threads that it asks for."""
    global noted, is_noting
    noted, is_noting = loops, loops is not None


cdef void note(int64_t count, int workers) noexcept with gil:
    if noted is not None:
        noted.append((count, workers))


def statistics():
    """How many tasks other threads have done for their callers, and how many threads the last parallel loop was allowed."""
    return workers_tasks, last_allowed


cdef void restart() noexcept nogil:
    """Forgets what was learnt about the machine's load, unless a loop is running."""
    if try_lock():
        governor.reset()
        unlock()


cdef void work_through(void* shared, int worker) noexcept nogil:
    """Finishes this worker's own share, then helps with the others'."""
    cdef ParallelLoop* loop = <ParallelLoop*>shared
    if worker >= loop.workers or (worker and stack_size() < kLeastStack):
        return
    cdef FloatMode found = enter_standard_mode()
    cdef Share* share
    cdef int64_t index, done = 0, start = 0 if worker else nanoseconds()
    cdef int turn
    for turn in range(loop.workers):
        share = &shares[(worker + turn) % loop.workers]
        index = take_next(&share.next)
        while index < share.end:
            loop.task(loop.job, index, worker)
            index, done = take_next(&share.next), done + 1
    set_float_mode(found)
    if worker == 0:
        loop.callers_tasks, loop.callers_time = done, nanoseconds() - start


cdef bint run_in_parallel(Task task, void* job, int64_t first, int64_t end, int workers, int threads) noexcept nogil:
    """False, with no task done, if the governor allows only one thread."""
    global workers_tasks, last_allowed
    cdef int64_t start = nanoseconds(), count = end - first
    cdef int worker, allowed = governor.allowed(threads, start)
    cdef ParallelLoop loop = ParallelLoop(task, job, <int>min(workers, allowed, count), 0, 0)
    last_allowed = allowed
    cdef bint can_borrow = can_borrow_pool(threads, start), borrows = can_borrow and allowed == threads
    if not borrows:
        # libgomp all but stops spinning while it has more threads than there are CPUs, even if they sleep. So on a busy machine
        # the team keeps PyTorch's own regions from spinning. With two more, that holds even where each core has two CPUs.
        keep_team(threads + 2 if can_borrow else threads)
    if loop.workers == 1:
        return False
    for worker in range(loop.workers):
        shares[worker].next = first + count * worker // loop.workers
        shares[worker].end = first + count * (worker + 1) // loop.workers
    if borrows:
        run_on_pool_or_guests(threads, loop.workers, work_through, &loop)
    else:
        run_on_team(loop.workers, work_through, &loop)
    cdef int64_t now = nanoseconds()
    governor.record(allowed, loop.callers_tasks, loop.callers_time, now - start - loop.callers_time, now)
    workers_tasks += count - loop.callers_tasks
    return True


cdef void schedule(Task task, void* job, int64_t count, int workers, int threads) noexcept nogil:
    """`run_tasks`, for a process whose thread count is `threads`."""
    cdef FloatMode found = enter_standard_mode()
    cdef bint finished = False, wants_workers = min(workers, threads) > 1
    cdef int64_t index = 0
    if is_noting:
        note(count, min(workers, threads))
        wants_workers = False
    while index < count and not finished:
        # While another caller has the workers, or the governor allows none, this one goes on alone and asks again after each task.
        if wants_workers and count - index > 1 and try_lock():
            finished = run_in_parallel(task, job, index, count, workers, threads)
            unlock()
        if not finished:
            task(job, index, 0)
            index += 1
    set_float_mode(found)


cdef struct Loops:
    Body body
    void* argument
    int64_t time


cdef void run_and_time(void* shared, int thread) noexcept nogil:
    cdef Loops* loops = <Loops*>shared
    cdef int64_t start = nanoseconds()
    loops.body(loops.argument)
    loops.time = nanoseconds() - start


cdef void schedule_together(Body body, void* argument, int threads) noexcept nogil:
    """`run_in_one_region`, for a process whose thread count is `threads`. convdrop's own team never leaves its region."""
    cdef Loops loops = Loops(body, argument, 0)
    cdef int64_t now, start = nanoseconds()
    cdef bint borrows = False
    if threads > 1 and try_lock():
        borrows = can_borrow_pool(threads, start) and governor.allowed(threads, start) == threads
        unlock()
    if not borrows:
        body(argument)
        return
    with_guests(threads, run_and_time, &loops)
    if try_lock():
        # The loops do not wait for a thread that is not running, but the region's end does.
        now = nanoseconds()
        governor.record(threads, 1, 0, now - start - loops.time, now)
        unlock()
