"""The kernels fit the smallest stacks that Python and OpenMP allow."""

import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from convdrop import _native
from programs import needs_threads, run

EVERY_KERNEL = """
    import convdrop as cd
    from convdrop import _backend, _verify

    def every_kernel():
        for isa in _backend.available_isas():
            _backend.set_isa(isa)
            assert _verify.differences("cpu")[1] == []
        for _ in range(5):
            # Operands that lie across each other, or in short rows, are staged.
            x = cd.randn(32, 32, 24, 24, requires_grad=True)
            y = cd.nn.functional.batch_norm(x, None, None, training=True) + x.transpose(2, 3)
            y = cd.nn.functional.dropout(y.contiguous(memory_format=cd.channels_last), 0.5)
            cd.nn.functional.max_pool2d(y, 2).sum().backward()

    cd.set_num_threads(2)
"""


def test_a_python_thread_with_a_small_stack_runs_every_kernel():
    # Python's own minimum is 32 KB. AArch64's C library refuses less than 128, and Windows gives at least 64.
    least = 64 << 10 if os.name == "nt" else max(32 << 10, os.sysconf("SC_THREAD_STACK_MIN"))
    if sys.version_info >= (3, 14):
        least = max(least, 72 << 10)  # It raises RecursionError on reaching the last 36 KB.
    run(EVERY_KERNEL + f"    threading.stack_size({least}); in_thread(every_kernel)")


@needs_threads
@pytest.mark.parametrize(("size", "then"), [("32K", "until_workers_help()"), ("16K", "")])
def test_workers_with_a_small_stack_run_every_kernel_or_none(size, then):
    run(EVERY_KERNEL + f"    every_kernel(); {then}", OMP_STACKSIZE=size)


@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("objdump"), reason="reads x86-64 code")
def test_no_function_of_any_instruction_set_has_a_large_frame():
    """It covers the instruction sets that this processor cannot run."""
    modules = Path(_native.__file__).parent.glob("*.so")
    code = subprocess.run(["objdump", "-d", "--no-show-raw-insn", *modules], capture_output=True, text=True).stdout
    # The second form starts a loop that probes each page of the frame.
    frames = re.findall(r"\t(?:sub +\$0x(\w{1,8}),%rsp|lea +-0x(\w+)\(%rsp\),%r11)\n", code)
    assert 1 << 10 < max(int(plain or probed, 16) for plain, probed in frames) <= 10 << 10
