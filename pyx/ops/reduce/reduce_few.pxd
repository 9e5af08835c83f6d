from convdrop._native.reduction cimport Reduction
from convdrop._native.step cimport Step


cdef Step sum_few(const Reduction* reduction)
