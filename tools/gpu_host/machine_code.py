"""Compiles the hot float32 kernels, and reports on their machine code. No GPU is needed.

It takes cuobjdump and nvdisasm from the CUDA toolkit, or from NVIDIA's packages nvidia-cuda-cuobjdump and
nvidia-cuda-nvdisasm. It fails if a kernel spills, if a 32-bit kernel divides in 64 bits, or if too few of the
instructions in the inner loop of the dense convolution's largest tile are FMAs.
"""

import argparse
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from convdrop._backend.cuda import source
from convdrop._backend.cuda.conv.micro_kernel import TILES

sys.path.append(str(Path(__file__).resolve().parents[1] / "hostcuda"))
import toolkit

MODULES = [
    *("conv/igemm", "conv/igemm_weight_grad", "conv/depthwise_2d", "conv/depthwise_weight_grad", "conv/direct"),
    *("ops/elementwise", "ops/rowwise", "ops/dropout"),
]
LARGEST_TILE, LEAST_FMA_SHARE = f"product_{TILES[4][0].name}", 0.75
OF_32_BITS = re.compile(r"light_.*|nchw_.*|nhwc_.*")

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)([^;]*);")


class Instruction(NamedTuple):
    address: int
    opcode: str
    operands: str


class Kernel(NamedTuple):
    name: str
    registers: int
    shared_bytes: int
    stack_bytes: int
    code: list[Instruction]
    divides_in_64_bits: bool  # by an instruction of the PTX, or by the multiplication that stands for one

    def loops(self) -> Iterator[list[Instruction]]:
        """From the target of each backward branch to that branch."""
        for last in self.code:
            target = re.search(r"0x([0-9a-f]+)\s*$", last.operands) if last.opcode.startswith("BRA") else None
            if target and int(target[1], 16) < last.address:
                yield [each for each in self.code if int(target[1], 16) <= each.address <= last.address]

    def inner_loop(self) -> list[Instruction]:
        """Of the loops with the most FMAs, the longest: there may be one for each layout. Branches not taken count.

        Loops around those are left out. If no loop has an FMA, it is the whole kernel.
        """
        loops = [loop for loop in self.loops() if count(loop, "FFMA")]
        spans = [(loop[0].address, loop[-1].address) for loop in loops]
        innermost = [
            loop
            for loop, span in zip(loops, spans, strict=True)
            if not any(span[0] <= other[0] and other[1] <= span[1] and other != span for other in spans)
        ]
        return max(innermost, key=lambda loop: (count(loop, "FFMA"), len(loop)), default=self.code)

    @property
    def fma_share(self) -> float:
        return count(self.inner_loop(), "FFMA") / len(self.inner_loop())

    @property
    def spills(self) -> bool:
        return bool(self.stack_bytes or count(self.code, "STL|LDL"))


def count(code: list[Instruction], opcodes: str) -> int:
    return sum([re.match(opcodes, each.opcode) is not None for each in code])


def tool_path(nvcc: str) -> str | None:
    """A search path that has cuobjdump, and the nvdisasm that it calls."""
    packages = importlib.util.find_spec("nvidia")
    roots = packages.submodule_search_locations or [] if packages else []
    folders = [os.environ["PATH"], toolkit.include_folder(nvcc).parent / "bin", Path(nvcc).resolve().parent]
    path = os.pathsep.join(map(str, [*folders, *[each for root in roots for each in Path(root).glob("*/bin")]]))
    return path if all(shutil.which(name, path=path) for name in ("cuobjdump", "nvdisasm")) else None


def kernels_of(text: str, architecture: str, nvcc: str, path: str) -> list[Kernel]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.cu").write_text(text)
        toolkit.check(nvcc, "--cubin", f"-arch={architecture}", *source.FLAGS, "-w", "--keep", "kernel.cu", cwd=folder)
        return read_kernels(Path(folder), path)


def read_kernels(folder: Path, path: str) -> list[Kernel]:
    """From the kernel.cubin and kernel.ptx that nvcc has left there."""
    command = [shutil.which("cuobjdump", path=path), "--dump-resource-usage", "--dump-sass", folder / "kernel.cubin"]
    dump = subprocess.check_output(command, env={**os.environ, "PATH": path}, text=True)
    entries = dict(re.findall(r"\.entry (\w+)\((.*?)^}", (folder / "kernel.ptx").read_text(), re.DOTALL | re.MULTILINE))
    listings = {part.split()[0]: part for part in dump.split("Function : ")[1:]}
    return [
        Kernel(
            name,
            *map(int, (registers, shared, stack)),
            [Instruction(int(at, 16), *rest) for at, *rest in _INSTRUCTION.findall(listings[name])],
            re.search(r"\b(div|rem|mul\.hi)\.[su]64", entries[name]) is not None,
        )
        for name, registers, stack, shared in sorted(
            re.findall(r"Function (\w+):\s+REG:(\d+) STACK:(\d+) SHARED:(\d+)", dump)
        )
    ]


def faults(kernels: list[Kernel]) -> list[str]:
    found = [f"{each.name} spills" for each in kernels if each.spills]
    for each in kernels:
        if OF_32_BITS.fullmatch(each.name) and each.divides_in_64_bits:
            found.append(f"{each.name} divides in 64 bits")
        if each.name == LARGEST_TILE and each.fma_share < LEAST_FMA_SHARE:
            found.append(f"{each.name} has {each.fma_share:.0%} FMAs in its inner loop, not {LEAST_FMA_SHARE:.0%}")
    return found


def table(kernels: list[Kernel]) -> str:
    lines = [
        "| Kernel | Registers | Shared bytes | Spills | Inner loop | Its FMAs | Its 16-byte loads | 64-bit division |",
        "| --- " * 8 + "|",
    ]
    for each in kernels:
        loop = each.inner_loop()
        cells = each.name, each.registers, each.shared_bytes, "YES" if each.spills else "none"
        cells += (
            f"{len(loop)}{' (no loop)' * (loop is each.code)}",
            f"{each.fma_share:.0%}",
            count(loop, r"LDG\S*\.128"),
        )
        lines.append(f"| {' | '.join(map(str, cells))} | {'in the kernel' if each.divides_in_64_bits else 'none'} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modules", nargs="*", default=MODULES, help="files of gpu/, such as conv/igemm")
    parser.add_argument("--architecture", default="sm_90", help="default: %(default)s")
    options = parser.parse_args()
    if unknown := set(options.modules) - set(source.all_modules()):
        parser.error(f"gpu/ has no {', '.join(sorted(unknown))}. Choose among {', '.join(source.all_modules())}.")
    nvcc = toolkit.find_nvcc() or parser.error("nvcc is not on PATH or in $CUDA_HOME/bin. Install the CUDA toolkit.")
    path = tool_path(nvcc) or parser.error("cuobjdump or nvdisasm is missing. Install convdrop's `test` extra.")
    kernels = kernels_of(source.program("float", *options.modules), options.architecture, nvcc, path)
    print(f"{table(kernels)}\n")
    if found := faults(kernels):
        sys.exit(f"{options.architecture}: {'; '.join(found)}.")
    print(f"{options.architecture}: {len(kernels)} kernels, none of which spills.")


if __name__ == "__main__":
    main()
