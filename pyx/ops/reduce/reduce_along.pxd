from convdrop._native.reduction cimport Reduction
from convdrop._native.step cimport Step
from convdrop._native.sum_kernels cimport TermKernels


cdef Step sum_along(const Reduction* reduction, const TermKernels* term)
