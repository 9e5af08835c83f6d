from libc.stdint cimport int64_t


cdef extern from "conv/epilogue.h" namespace "convdrop" nogil:
    enum:
        kIdentity
        kRelu
        kClamp
        kLeak
        kWidestVector

    struct Epilogue:
        bint normalizes, adds_residual
        int activation
        const char* affine[3]
        int64_t varies[3]
        int64_t residual
        char limits[2][kWidestVector]
