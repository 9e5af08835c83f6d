"""convdrop's own OpenMP team, whose one parallel region lasts from call to call.

A region for each call would meet two barriers, where libgomp spins for milliseconds on any thread that is not running.
Here the caller opens a gate, works, closes it, and waits only for the workers that came in meanwhile.

The region belongs to a thread of its own, so it has a thread pool of its own: other OpenMP users cannot resize that, and
a forked child can start a new one. That thread does no tasks: it holds OpenMP's first place, where the caller works.
In a build without OpenMP, it starts the workers itself.

For the length of a program, the threads of PyTorch's pool may form a *guest* team, with the same gate.
"""

from libc.stdint cimport int64_t, uint32_t
from libc.stdlib cimport calloc, free

from convdrop._native.openmp cimport Work, kHasOpenMp, omp_set_dynamic, run_parallel
from convdrop._native.sync cimport atomic_read, atomic_replace, atomic_sub, atomic_swap, atomic_write, cpu_relax
from convdrop._native.system cimport (
    Thread, at_fork, detach_thread, join_thread, nanoseconds, sleep_on, start_thread, wake, yield_core,
)
from convdrop._native.torch_pool cimport run_on_pool


cdef extern from *:
    """
    static thread_local void* guests = nullptr;
    """
    void* guests  # the Team that this thread has made of its pool


cdef enum:
    # In nanoseconds.
    kWorkerSpin = 10_000  # covers the gap between two loops of one kernel
    kWorkerYield = 1_000_000  # covers the Python between two kernels
    kCallerSpin = 200_000
    kIdleCheck = 1_000_000_000


cdef enum:
    # The states of a mailbox.
    kIdle, kAsleep, kCalled, kDismissed


cdef enum:
    # The flags of the gate. Its low bits count the workers inside.
    kOpen = 1 << 30
    kCallerAsleep = 1 << 29


cdef struct Mailbox:
    uint32_t state
    uint32_t rest_of_cache_line[15]


cdef struct Team:
    int size
    Mailbox* mailboxes
    uint32_t gate, needed
    # The current call. It stays as it is while the gate is open or has a worker inside.
    Work work
    void* argument


cdef uint32_t locked = False
cdef Team* current = NULL


cdef bint try_lock() noexcept nogil:
    """`keep_team` and `run_on_team` need the lock. Nobody waits for it."""
    return atomic_replace(&locked, False, True)


cdef void unlock() noexcept nogil:
    atomic_write(&locked, False)


cdef void after_fork_in_child() noexcept nogil:
    global current
    current = NULL
    unlock()


at_fork(NULL, after_fork_in_child)


cdef void post(Mailbox* mailbox, uint32_t message) noexcept nogil:
    if atomic_swap(&mailbox.state, message) == kAsleep:
        wake(&mailbox.state)


cdef uint32_t receive(Mailbox* mailbox) noexcept nogil:
    cdef int64_t start = nanoseconds(), waited
    while atomic_read(&mailbox.state) == kIdle:
        waited = nanoseconds() - start
        if waited >= kWorkerYield:
            atomic_replace(&mailbox.state, kIdle, kAsleep)
        elif waited >= kWorkerSpin:
            # Whoever shares this core had better take it now than in the middle of a task.
            yield_core()
        else:
            cpu_relax()
    while atomic_read(&mailbox.state) == kAsleep:
        sleep_on(&mailbox.state, kAsleep, 0)
    return atomic_swap(&mailbox.state, kIdle)


cdef bint enter(uint32_t* gate) noexcept nogil:
    cdef uint32_t found = atomic_read(gate)
    while found & kOpen and not atomic_replace(gate, found, found + 1):
        found = atomic_read(gate)
    return found & kOpen != 0


cdef void leave(uint32_t* gate) noexcept nogil:
    if atomic_sub(gate, 1) == kCallerAsleep + 1:
        wake(gate)


cdef void close(uint32_t* gate) noexcept nogil:
    """Returns once the last worker has left."""
    cdef uint32_t inside = atomic_sub(gate, kOpen) - kOpen
    cdef int64_t start = nanoseconds()
    while inside & ~kCallerAsleep:
        if nanoseconds() - start < kCallerSpin:
            cpu_relax()
        elif atomic_replace(gate, inside, inside | kCallerAsleep):
            # An idle core can take over a worker that has lost its own.
            sleep_on(gate, inside | kCallerAsleep, 0)
        inside = atomic_read(gate)


cdef void dismiss_team() noexcept nogil:
    """Lets the threads end, without waiting for them."""
    global current
    cdef int thread
    if current != NULL:
        # The leader comes last, because it frees the team.
        for thread in range(current.size - 1, -1, -1):
            post(&current.mailboxes[thread], kDismissed)
    current = NULL


cdef void watch(Team* team) noexcept nogil:
    """Dismisses a team that is no longer needed. Even asleep, its threads would keep libgomp's others from spinning."""
    cdef uint32_t* state = &team.mailboxes[0].state
    cdef int64_t next_check = 0
    atomic_replace(state, kIdle, kAsleep)
    while atomic_read(state) != kDismissed:
        if nanoseconds() >= next_check:
            next_check = nanoseconds() + kIdleCheck
            if not atomic_swap(&team.needed, False) and try_lock():
                if current == team:
                    dismiss_team()
                unlock()
        sleep_on(state, kAsleep, kIdleCheck // 1_000_000_000)


cdef void serve(void* shared, int thread) noexcept nogil:
    cdef Team* team = <Team*>shared
    if thread == 0:
        watch(team)
        return
    while receive(&team.mailboxes[thread]) != kDismissed:
        if enter(&team.gate):
            team.work(team.argument, thread)
            leave(&team.gate)


cdef struct Worker:
    Team* team
    int index
    Thread thread


cdef void* serve_as(void* shared) noexcept nogil:
    cdef Worker* worker = <Worker*>shared
    serve(worker.team, worker.index)
    return NULL


cdef void serve_on_plain_threads(Team* team) noexcept nogil:
    """With as many workers as the system grants."""
    cdef Worker* workers = <Worker*>calloc(team.size, sizeof(Worker))
    cdef int index, started = 1
    while workers != NULL and started < team.size:
        workers[started].team, workers[started].index = team, started
        if not start_thread(&workers[started].thread, serve_as, &workers[started]):
            break
        started += 1
    serve(team, 0)
    for index in range(1, started):
        join_thread(workers[index].thread)
    free(workers)


cdef void* lead(void* shared) noexcept nogil:
    cdef Team* team = <Team*>shared
    if kHasOpenMp:
        # OMP_DYNAMIC would size the team for good by the load of this moment. The setting is this thread's alone.
        omp_set_dynamic(False)
        run_parallel(team.size, serve, team)
    else:
        serve_on_plain_threads(team)
    free(team)
    return NULL


cdef Team* new_team(int size) noexcept nogil:
    cdef Team* team = <Team*>calloc(1, sizeof(Team) + (1 + size) * sizeof(Mailbox))
    if team != NULL:
        team.size, team.mailboxes, team.needed = size, <Mailbox*>(team + 1) + 1, True
    return team


cdef Team* start_team(int size) noexcept nogil:
    """Null if the system refuses the memory or the thread."""
    cdef Thread leader
    cdef Team* team = new_team(size)
    if team == NULL:
        return NULL
    if not start_thread(&leader, lead, team):
        free(team)
        return NULL
    detach_thread(leader)
    return team


cdef void keep_team(int size) noexcept nogil:
    """Starts a team, unless there is one of at least this size. It does not wait for the threads."""
    global current
    if current == NULL or current.size < size:
        dismiss_team()
        current = start_team(size)
    else:
        atomic_write(&current.needed, True)


cdef void run_on(Team* team, int workers, Work work, void* argument) noexcept nogil:
    cdef int thread
    team.work, team.argument = work, argument
    atomic_write(&team.gate, kOpen)
    for thread in range(1, min(workers, team.size)):
        post(&team.mailboxes[thread], kCalled)
    work(argument, 0)
    close(&team.gate)


cdef void run_on_team(int workers, Work work, void* argument) noexcept nogil:
    """Calls work(argument, 0) here, and work(argument, thread) on any of the team's threads that come in time.

    It sends for those below `workers`, but one that an earlier call sent for may come too, and any may come twice.
    """
    if current == NULL:
        work(argument, 0)
    else:
        run_on(current, workers, work, argument)


cdef struct Visit:
    Team* team
    Work body
    void* argument


cdef void host_or_serve(void* shared, int thread) noexcept nogil:
    global guests
    cdef Visit* visit = <Visit*>shared
    if thread:
        serve(visit.team, thread)
        return
    guests = visit.team
    visit.body(visit.argument, 0)
    guests = NULL
    for thread in range(1, visit.team.size):
        post(&visit.team.mailboxes[thread], kDismissed)


cdef void with_guests(int threads, Work body, void* argument) noexcept nogil:
    """Calls body(argument, 0) here, inside one region of this thread's pool."""
    cdef Visit visit = Visit(NULL, body, argument)
    if guests == NULL:
        visit.team = new_team(threads)
    if visit.team == NULL:
        body(argument, 0)
    else:
        run_on_pool(threads, host_or_serve, &visit)
        free(visit.team)


cdef void run_on_pool_or_guests(int threads, int workers, Work work, void* argument) noexcept nogil:
    """As `run_on_team`, on this thread's pool."""
    if guests == NULL:
        run_on_pool(threads, work, argument)
    else:
        run_on(<Team*>guests, workers, work, argument)
