// Runs a grid, one block at a time. Each CUDA thread is a fiber, and runs until it ends or must wait for others.
// No thread starts before the one ahead of it waits, so a missing barrier gives wrong values in one order or the other.
#include <fenv.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#include "driver.h"

hostcuda::Thread hostcuda_thread;

namespace hostcuda {
namespace {

constexpr int kMostThreads = 1024, kWarp = 32;
constexpr size_t kStackBytes = (128 << 10) + 320;  // not a power of two, or all stacks would share their cache sets

enum State { kReady, kAtBarrier, kAtShuffle, kEnded, kStates };
using Place = void* [5];  // for __builtin_setjmp, which unlike swapcontext makes no system call

struct Fiber {
    Place place;
    State state;
    uint3 index;
    unsigned mask;
    int source_lane;
    uint64_t sent, received;
};

Fiber fibers[kMostThreads], *running;
int fibers_made;
Place scheduler;
const Grid* grid;

[[gnu::noinline]] void jump(Place to) { __builtin_longjmp(to, 1); }

[[gnu::noinline]] void switch_to(Place from, Place to) {
    if (!__builtin_setjmp(from)) jump(to);
}

void wait_as(State state) {
    running->state = state;
    switch_to(running->place, scheduler);
}

void fiber_main() {
    for (;;) {
        wait_as(kEnded);
        grid->kernel->run(grid->parameters);
    }
}

[[gnu::noinline]] void make_fiber(int number) {
    static char* stacks =
        (char*)mmap(nullptr, kMostThreads * kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    static ucontext_t start;
    getcontext(&start);
    start.uc_stack = {stacks + number * kStackBytes, 0, kStackBytes};
    makecontext(&start, fiber_main, 0);
    running = &fibers[number];
    if (!__builtin_setjmp(scheduler)) setcontext(&start);
}

// Completes the shuffle that `thread` waits at, if every lane of its mask has come to it.
bool complete_shuffle(int thread, int threads) {
    int first = thread / kWarp * kWarp;
    Fiber* warp = fibers + first;
    unsigned mask = fibers[thread].mask;
    for (int lane = 0; lane < kWarp; ++lane)
        if (mask >> lane & 1 && (first + lane >= threads || warp[lane].state != kAtShuffle || warp[lane].mask != mask)) return false;
    for (int lane = 0; lane < kWarp; ++lane) {
        if (!(mask >> lane & 1)) continue;
        int source = warp[lane].source_lane;
        warp[lane].received = mask >> source & 1 ? warp[source].sent : ~uint64_t(0);
        warp[lane].state = kReady;
    }
    return mask >> (thread - first) & 1;
}

// False if the threads wait for each other in vain.
bool run_block(int threads, bool reversed) {
    for (int count[kStates] = {0, threads}; count[kEnded] < threads;) {
        bool released = count[kAtBarrier] == threads || count[kReady];
        for (int thread = 0; thread < threads; ++thread) {
            if (count[kAtBarrier] == threads) fibers[thread].state = kReady;
            else if (fibers[thread].state == kAtShuffle) released |= complete_shuffle(thread, threads);
        }
        if (!released) return false;
        memset(count, 0, sizeof count);
        for (int turn = 0; turn < threads; ++turn) {
            int thread = reversed ? threads - 1 - turn : turn;
            running = &fibers[thread];
            if (running->state == kReady) {
                hostcuda_thread.index = running->index;
                hostcuda_thread.lane = thread % kWarp;
                switch_to(scheduler, running->place);
            }
            ++count[running->state];
        }
    }
    return true;
}

uint3 unravel(size_t index, uint3 size) {
    return {unsigned(index % size.x), unsigned(index / size.x % size.y), unsigned(index / size.x / size.y)};
}

CUresult report(CUresult fault, const char* what) {
    uint3 block = hostcuda_thread.block, thread = hostcuda_thread.index;
    fprintf(stderr, "hostcuda: %s in %s, block (%u, %u, %u), thread (%u, %u, %u)\n", what, grid->name, block.x, block.y, block.z,
            thread.x, thread.y, thread.z);
    return fault;
}

CUresult run_blocks() {
    int threads = grid->block_size.x * grid->block_size.y * grid->block_size.z;
    size_t blocks = size_t(grid->size.x) * grid->size.y * grid->size.z;
    bool reversed = setting("HOSTCUDA_REVERSE", 0);
    while (fibers_made < threads) make_fiber(fibers_made++);
    for (int thread = 0; thread < threads; ++thread) fibers[thread].index = unravel(thread, grid->block_size);
    hostcuda_thread = {{}, {}, grid->block_size, grid->size, 0, grid->dynamic_shared};
    for (size_t turn = 0; turn < blocks; ++turn) {
        hostcuda_thread.block = unravel(reversed ? blocks - 1 - turn : turn, grid->size);
        if (grid->static_bytes) memset(grid->static_shared, 0xff, grid->static_bytes);
        if (grid->dynamic_bytes) memset(grid->dynamic_shared, 0xff, grid->dynamic_bytes);
        if (!run_block(threads, reversed))
            return report(CUDA_ERROR_LAUNCH_FAILED, "a barrier or shuffle that not every thread reaches");
    }
    return CUDA_SUCCESS;
}

// A GPU knows nothing of the host thread's rounding mode.
void set_float_mode(bool flushes_subnormals) {
    fesetenv(FE_DFL_ENV);
#if defined(__x86_64__)
    __builtin_ia32_ldmxcsr(flushes_subnormals ? 0x9fc0 : 0x1f80);
#elif defined(__aarch64__)
    __builtin_aarch64_set_fpcr(flushes_subnormals ? 1 << 24 : 0);
#endif
}

constexpr int kSignals[] = {SIGSEGV, SIGILL, SIGTRAP};  // the alignment check traps with one of the last two
struct sigaction earlier_handlers[NSIG];
sigjmp_buf on_fault;
thread_local CUcontext launching;

void handle_fault(int signal, siginfo_t* information, void*) {
    // Another host thread's fault comes again, to the handler that was there before.
    if (!launching) sigaction(signal, &earlier_handlers[signal], nullptr);
    else if (signal != SIGSEGV || !open_memory(launching, uintptr_t(information->si_addr))) siglongjmp(on_fault, signal);
}

}  // namespace

CUresult run_grid(CUcontext context, const Grid& launched) {
    grid = &launched;
    launching = context;
    fenv_t callers_mode;
    fegetenv(&callers_mode);
    set_float_mode(grid->kernel->flushes_subnormals);
    struct sigaction handler = {};
    handler.sa_sigaction = handle_fault;
    handler.sa_flags = SA_SIGINFO | SA_NODEFER;
    for (int signal : kSignals) sigaction(signal, &handler, &earlier_handlers[signal]);

    CUresult fault;
    switch (sigsetjmp(on_fault, 0)) {
        case 0:
            fault = run_blocks();
            break;
        case SIGSEGV:
            fault = report(CUDA_ERROR_ILLEGAL_ADDRESS, "an access outside the context's memory");
            break;
        default:
            fault = report(CUDA_ERROR_MISALIGNED_ADDRESS, "a misaligned access");
    }
    if (fault) fibers_made = 0;  // some are in the middle of the kernel

    for (int signal : kSignals) sigaction(signal, &earlier_handlers[signal], nullptr);
    fesetenv(&callers_mode);
    launching = nullptr;
    return fault;
}

}  // namespace hostcuda

using namespace hostcuda;

void hostcuda_barrier() { wait_as(kAtBarrier); }
void hostcuda_yield() { wait_as(kReady); }

uint64_t hostcuda_shuffle(unsigned mask, uint64_t value, int source_lane) {
    running->mask = mask;
    running->sent = value;
    running->source_lane = source_lane;
    wait_as(kAtShuffle);
    return running->received;
}
