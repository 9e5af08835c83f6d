"""The machine's limits: its FMA peak, and the bandwidth of a plain copy."""

import ctypes
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

from engines.measures import Call
from workloads.layers import operand


class Machine:
    """limits.cpp, built for the instruction set in CONVDROP_ISA."""

    def __init__(self, threads: int) -> None:
        flags = {
            "avx512": ["-mavx512f", "-DVECTOR_BYTES=64"],
            "avx2": ["-mavx2", "-mfma", "-DVECTOR_BYTES=32"],
        }.get(os.environ["CONVDROP_ISA"], ["-DVECTOR_BYTES=16"])
        with tempfile.TemporaryDirectory() as folder:
            source, target = Path(__file__).with_name("limits.cpp"), Path(folder, "limits.so")
            flags += ["-O2", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"]
            subprocess.run([*shlex.split(os.environ.get("CXX", "c++")), *flags, source, "-o", target], check=True)
            self.library, self.threads = ctypes.CDLL(str(target)), threads
        self.library.multiply_add.restype = ctypes.c_double

    def multiply_add(self, steps: int) -> Call:
        sink = (ctypes.c_float * 2)(0.37, 0)
        return lambda: self.library.multiply_add(ctypes.c_int64(steps), sink, self.threads)

    def copy(self, elements: int) -> Call:
        source, target = (operand([elements], "default", "float32", seed) for seed in range(2))
        arguments = (
            ctypes.c_void_p(target.ctypes.data),
            ctypes.c_void_p(source.ctypes.data),
            ctypes.c_int64(source.nbytes),
        )

        def call() -> bool:
            self.library.copy(*arguments, self.threads)
            return bool(target[-1] == source[-1])

        return call
