"""A convolution primitive as a Step: the kernel calls of one plan, and the chain that finishes them."""

from cpython.object cimport PyObject
from libc.stdint cimport int64_t
from libc.string cimport memset

from convdrop._native.copy_kernels cimport copy_kernels
from convdrop._native.finish cimport Finish, Finisher
from convdrop._native.kernels cimport bias_at
from convdrop._native.runtime cimport kernels_for
from convdrop._native.step cimport Step


cdef enum:
    kMostCalls = 6  # the planner's PhasesAsChannels makes that many


cdef class Runner:
    """One KernelCall of the planner. It never changes, so any number of threads may run it."""

    cdef bint run(self, const Operands* operands, char* scratch) noexcept nogil:
        """False if it skips padded taps and has met an Inf or a NaN, whose product with them is NaN. The output is then wrong."""
        return False

    cdef void pack_weights(self, const Operands* operands, char* packed) noexcept nogil:
        """Puts the weights and the bias into `packed_bytes` of zeros."""

    def pack_into(self, size_t packed, size_t weight, size_t bias, int64_t bias_stride):
        cdef Operands operands = Operands(NULL, NULL, <const char*>weight, bias_at(bias), bias_stride, False, NULL)
        with nogil:
            memset(<char*>packed, 0, self.packed_bytes)
            self.pack_weights(&operands, <char*>packed)

    def unpack_from(self, size_t packed, size_t weight):
        """Undoes `pack_into` for the weights. A runner whose weights are always small leaves them as they are."""


cdef struct BoundCall:
    PyObject* runner
    int64_t out_offset, weight_offset, bias_stride
    bint swaps_operands


cdef class ConvStep(Step):
    """Its operands are the output, the two factors, the bias unless `bias_stride` is None, and `arrays` more for `finisher`.

    Where a runner gives up, `fallback()` gives a step with the same operands that skips nothing.
    """

    cdef BoundCall calls[kMostCalls]
    cdef int count, operands, first_array
    cdef bint is_packed, finishes
    cdef tuple runners  # keeps those of `calls` alive
    cdef Finisher finisher
    cdef object fallback

    def __init__(self, calls, bias_stride, bint is_packed, Finisher finisher, int arrays, fallback):
        cdef Runner runner
        if len(calls) > kMostCalls:
            raise ValueError(f"ConvStep: a plan has {len(calls)} kernel calls. Plan at most {kMostCalls}.")
        self.runners = tuple([call.runner(call) for call in calls])
        for runner, call in zip(self.runners, calls):
            stride = 0 if call.broadcasts_bias else bias_stride or 0
            self.calls[self.count] = BoundCall(<PyObject*>runner, call.out_offset, call.weight_offset, stride, call.swaps_operands)
            self.count, self.scratch_bytes = self.count + 1, max(self.scratch_bytes, runner.scratch_bytes)
        self.is_packed, self.finisher, self.finishes, self.fallback = is_packed, finisher, finisher is not None, fallback
        self.first_array = 3 if bias_stride is None else 4
        self.operands = self.first_array + arrays

    cdef int run(self, char** operands, char* scratch) except -1 nogil:
        cdef Operands given
        cdef Finish finish
        cdef const BoundCall* call
        cdef int index
        given.bias, given.is_packed = bias_at(<size_t>operands[3] if self.first_array == 4 else 0), self.is_packed
        given.finish = NULL
        if self.finishes:
            self.finisher.bind(&finish, operands[0], operands + self.first_array)
            given.finish = &finish
        for index in range(self.count):
            call = &self.calls[index]
            given.out, given.bias_stride = operands[0] + call.out_offset, call.bias_stride
            given.source, given.weight = operands[1 + call.swaps_operands], operands[2 - call.swaps_operands] + call.weight_offset
            if not (<Runner>call.runner).run(&given, scratch):
                with gil:
                    return self.fall_back(operands)
        return 0

    cdef int fall_back(self, char** operands) except -1:
        cdef Step step = self.fallback()
        return step.run_on([<size_t>operands[index] for index in range(self.operands)])

    def __sizeof__(self):
        parts = (self.runners, *self.runners, self.finisher, self.fallback)
        return type(self).__basicsize__ + sum([part.__sizeof__() for part in parts])


def all_finite(size_t address, int64_t size, int itemsize):
    """Of the floats in `size` bytes."""
    return copy_kernels(kernels_for(itemsize)).all_finite(<const char*>address, size)
