// Streams and events. Work on a non-blocking stream waits until something waits for it, which is the latest that a GPU
// could run it, so a forgotten wait reads stale values. All other work runs at once.
#include <time.h>

#include <deque>
#include <memory>
#include <set>

#include "driver.h"

struct CUstream_st {
    CUcontext context;
    bool non_blocking;
    std::deque<std::unique_ptr<hostcuda::Work>> pending;

    void step() {
        auto work = std::move(pending.front());
        pending.pop_front();
        work->run();
    }
    void finish() {
        while (!pending.empty()) step();
    }
};

namespace hostcuda {
namespace {

// One recording of an event.
struct Mark {
    CUstream stream;
    bool reached = false;
    double milliseconds = 0;

    void reach() {
        while (!reached) stream->step();
    }
};

auto& streams = *new std::set<CUstream>;

bool is_default(CUstream stream) { return !stream || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD; }
bool is_valid(CUstream stream) { return is_default(stream) || (streams.count(stream) && stream->context == current_context()); }

}  // namespace

CUresult submit(CUstream stream, Work* work) {
    std::unique_ptr<Work> owned(work);
    if (!is_valid(stream)) return CUDA_ERROR_INVALID_HANDLE;
    if (!is_default(stream) && stream->non_blocking) stream->pending.push_back(std::move(owned));
    else owned->run();
    return CUDA_SUCCESS;
}

void finish_streams(CUcontext context) {
    for (CUstream stream : streams)
        if (stream->context == context) stream->finish();
}

}  // namespace hostcuda

using namespace hostcuda;

struct CUevent_st {
    std::shared_ptr<Mark> mark;
};

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
    HOSTCUDA_ENTER();
    streams.insert(*stream = new CUstream_st{current_context(), bool(flags & CU_STREAM_NON_BLOCKING), {}});
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) {
    std::lock_guard guard(lock);
    if (!streams.erase(stream)) return CUDA_ERROR_INVALID_HANDLE;
    stream->finish();
    delete stream;
    return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
    HOSTCUDA_ENTER();
    if (!is_valid(stream)) return CUDA_ERROR_INVALID_HANDLE;
    ++counts.synchronizations;
    if (!is_default(stream)) stream->finish();
    return context_status();
}

// Polling must end, so a query runs the work.
CUresult cuStreamQuery(CUstream stream) { return cuStreamSynchronize(stream); }
CUresult cuEventQuery(CUevent event) { return cuEventSynchronize(event); }

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
    HOSTCUDA_ENTER();
    return event->mark ? enqueue(stream, [mark = event->mark] { mark->reach(); }) : CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* event, unsigned) {
    HOSTCUDA_ENTER();
    *event = new CUevent_st;
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
    std::lock_guard guard(lock);
    delete event;
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    HOSTCUDA_ENTER();
    if (!is_valid(stream)) return CUDA_ERROR_INVALID_HANDLE;
    event->mark = std::make_shared<Mark>(Mark{stream});
    return enqueue(stream, [mark = event->mark] {
        timespec now;
        clock_gettime(CLOCK_MONOTONIC, &now);
        mark->milliseconds = now.tv_sec * 1e3 + now.tv_nsec * 1e-6;
        mark->reached = true;
    });
}

CUresult cuEventSynchronize(CUevent event) {
    HOSTCUDA_ENTER();
    ++counts.synchronizations;
    if (event->mark) event->mark->reach();
    return context_status();
}

CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
    HOSTCUDA_ENTER();
    if (!start->mark || !end->mark) return CUDA_ERROR_INVALID_HANDLE;
    if (!start->mark->reached || !end->mark->reached) return CUDA_ERROR_NOT_READY;
    *milliseconds = end->mark->milliseconds - start->mark->milliseconds;
    return CUDA_SUCCESS;
}
