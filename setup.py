"""Builds pyx/ as convdrop._native, with one copy of the micro-kernels for each instruction set."""

import hashlib
import importlib.util
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py
from setuptools.errors import CompileError, LinkError

INCLUDE_DIRS = ["pyx/kernels", "pyx/runtime", "convdrop/include"]

# None of these may change a value. They follow the user's CXXFLAGS, and undo any that would.
FLAGS = ["-std=c++17", "-g0", "-fno-fast-math", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"]
# The kernels join conditions with & and |, so that they do not branch. Clang would warn of each.
QUIET_FLAGS = ["-Wno-bitwise-conditional-parentheses"]
KERNEL_FLAGS = ["-O3"]
# The convolution kernels are vectorised and unrolled by hand, so these passes would only take time.
CONV_FLAGS = ["-O2", "-fno-tree-vectorize"]
CONV_GCC_FLAGS = ["-fno-code-hoisting", "-fno-crossjumping", "-fno-gcse", "-fno-ipa-icf", "-fno-schedule-insns2"]
CONV_GCC_FLAGS += ["-fno-thread-jumps", "-fno-tree-pre", "-fno-tree-vrp"]
# The depthwise tiles test each column for padding, and these two passes join the tests. A 7x7 layer gains 7%.
DEPTHWISE_NEEDS = {"-fno-thread-jumps", "-fno-tree-vrp"}
# The Cython modules only compute indices. Vectorising their small structs stalls on store forwarding.
MODULE_FLAGS = ["-O2", "-fno-tree-vectorize"]
DIRECTIVES = {"language_level": 3, "cdivision": True, "auto_pickle": False, "binding": False}
OPENMP_PROBE = "#include <omp.h>\nint main() { return omp_get_max_threads(); }\n"

X86 = {
    "avx512": ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx2", "-mfma"],
    "avx2": ["-mavx2", "-mfma"],
}
ARM: dict[str, list[str]] = {"neon": []}


def target_platform() -> str:
    """Each instruction set has its own flags, so a Mac builds for one processor, even under a universal Python."""
    name = sysconfig.get_platform()
    if name.startswith("macosx"):
        asked = re.findall(r"-arch\s+(\S+)", os.environ.get("ARCHFLAGS", ""))
        if len(set(asked)) > 1:
            raise SystemExit(f"convdrop cannot be built for {' and '.join(asked)} at once. Name one in ARCHFLAGS.")
        machine = asked[0] if asked else platform.machine()
        name = f"{name.rpartition('-')[0]}-{machine}"
        # These reach the compiler, and the wheel's name.
        os.environ.update(ARCHFLAGS=f"-arch {machine}", _PYTHON_HOST_PLATFORM=name)
    elif name.startswith(("win", "mingw")) and name not in WINDOWS_TARGETS:
        raise SystemExit(f"convdrop cannot be built for {name}. Use a 64-bit Python from python.org or conda-forge.")
    return name


WINDOWS_TARGETS = {"win-amd64": "x86_64-windows-gnu", "win-arm64": "aarch64-windows-gnu"}
PLATFORM = target_platform()
IS_WINDOWS = PLATFORM in WINDOWS_TARGETS
if IS_WINDOWS:
    X86["avx512"].append("-mevex512")  # its Clang is told of every feature, and otherwise that this one is off
VECTOR_ISAS = {"x86_64": X86, "amd64": X86, "aarch64": ARM, "arm64": ARM}.get(PLATFORM.rpartition("-")[2], {})


def chosen_isas() -> dict[str, list[str]]:
    isas = {**VECTOR_ISAS, "scalar": []}
    wanted = os.environ.get("CONVDROP_BUILD_ISAS", "").replace(",", " ").split() or isas
    if unknown := set(wanted) - set(isas):
        raise SystemExit(f"CONVDROP_BUILD_ISAS names {', '.join(unknown)}. Choose among {', '.join(isas)}.")
    return {name: flags for name, flags in isas.items() if name in wanted or name == "scalar"}


def staged_sources() -> Path:
    """Cython finds a cimported module by its package path, so it gets the sources under that path."""
    staged = Path("build/cython/convdrop/_native")
    staged.mkdir(parents=True, exist_ok=True)
    for package in (staged.parent, staged):
        (package / "__init__.py").touch()
    sources: dict[str, Path] = {}
    for source in Path("pyx").rglob("*.p[xy][dx]"):
        if sources.setdefault(source.name, source) != source:
            raise SystemExit(f"{source} and {sources[source.name]} would be one module. Rename one of them.")
    # Cython would still read a .pxd that has left pyx/.
    for copy in staged.glob("*.p[xy][dx]"):
        if copy.name not in sources:
            copy.unlink()
    for name, source in sources.items():
        copy = staged / name
        if not copy.exists() or copy.read_bytes() != source.read_bytes():
            shutil.copyfile(source, copy)
    return staged


def is_up_to_date(target: Path) -> bool:
    """By the list of headers that the compiler wrote beside it."""
    listing = target.with_suffix(".d")
    if not (target.exists() and listing.exists()):
        return False
    paths = re.findall(r"(?:\\[^\n]|[^\s\\])+", listing.read_text("utf-8").partition(": ")[2])
    sources = [Path(path.replace("\\ ", " ")) for path in paths]
    return all(source.exists() and source.stat().st_mtime <= target.stat().st_mtime for source in sources)


class WindowsClang:
    """Clang with MinGW-w64's headers, from the `ziglang` package, in place of setuptools' compiler.

    MSVC lacks the kernels' vector types, and GCC misaligns AVX registers on a Windows stack.
    """

    def __init__(self, include_dirs: list[str], library_dirs: list[str]) -> None:
        package = importlib.util.find_spec("ziglang")
        if package is None or package.origin is None:
            raise SystemExit(
                "On Windows, convdrop cannot be built by MSVC or GCC. It takes Clang from the package `ziglang`, "
                "which is not installed. Run `pip install .` without --no-build-isolation, or install the build "
                "requirements of pyproject.toml first."
            )
        self.driver = [str(Path(package.origin).with_name("zig")), "cc", "-target", WINDOWS_TARGETS[PLATFORM]]
        # Nothing needs C++'s run-time library. Only its headers are used.
        self.compiler_so_cxx = [self.driver[0], "c++", *self.driver[2:], "-DNDEBUG", "-DMS_WIN64", "-fwrapv"]
        self.compiler_so_cxx += ["-fno-exceptions", "-fno-rtti", "-fno-threadsafe-statics"]
        self.compiler_so_cxx += [f"-I{folder}" for folder in include_dirs]
        python = f"python{sys.version_info.major}{sys.version_info.minor}"
        self.libraries = [f"-L{folder}" for folder in library_dirs if Path(folder).is_dir()]
        self.libraries += [f"-l{python}", "-lapi-ms-win-core-synch-l1-2-0"]

    def object_filenames(self, sources: list[str], output_dir: str) -> list[str]:
        return [str(Path(output_dir, source).with_suffix(".o")) for source in sources]

    def compile(self, sources: list[str], output_dir: str, include_dirs: list[str], extra_postargs: list[str]) -> None:
        for source, target in zip(sources, self.object_filenames(sources, output_dir), strict=True):
            Path(target).parent.mkdir(parents=True, exist_ok=True)
            flags = [*(f"-I{folder}" for folder in include_dirs), *extra_postargs, "-MF", f"{target[:-2]}.d"]
            if subprocess.call([*self.compiler_so_cxx, *flags, "-c", source, "-o", target]):
                raise CompileError(f"Clang could not compile {source}.")

    def link_shared_object(self, objects: list[str], target: str, **_: object) -> None:
        # The linker writes an import library beside its output.
        linked = Path("build/linked", Path(target).name)
        for folder in (linked.parent, Path(target).parent):
            folder.mkdir(parents=True, exist_ok=True)
        if subprocess.call([*self.driver, "-shared", "-s", "-O2", *objects, *self.libraries, "-o", str(linked)]):
            raise LinkError(f"Clang could not link {target}.")
        shutil.copyfile(linked, target)


class BuildWithKernels(build_ext):
    """Links the micro-kernels into `runtime`. Each needs flags of its own, which an Extension cannot give.

    Objects stay in build/ even under pip, so a second build compiles only what has changed.
    """

    def build_extensions(self) -> None:
        if IS_WINDOWS:
            self.compiler = WindowsClang(self.include_dirs, self.library_dirs)
        isas, staged, openmp = chosen_isas(), staged_sources(), self.openmp_flag()
        levels = self.kernel_flags()
        with ThreadPoolExecutor(self.parallel or os.cpu_count()) as pool:
            kernels = [
                pool.submit(self.compiled, source, [openmp, *level, *flags, "-include", f"isa/{isa}.h"])
                for isa, flags in isas.items()
                for source, level in levels.items()
            ]
            if IS_WINDOWS:
                kernels.append(pool.submit(self.compiled, Path("pyx/runtime/system/fma.cpp"), KERNEL_FLAGS))
            modules = []
            # Cython runs on this thread, while the others compile.
            for extension in self.extensions:
                source, flags = staged / Path(extension.sources[0]).name, [openmp, *MODULE_FLAGS]
                translated = Extension(extension.name, [str(source)], language="c++")
                cythonize([translated], include_path=["build/cython"], compiler_directives=DIRECTIVES, quiet=True)
                if source.stem == "runtime":
                    flags += [f"-DCONVDROP_BUILT_{isa}" for isa in isas]
                module = pool.submit(self.compiled, source.with_suffix(".cpp"), flags)
                modules.append([module, *kernels] if source.stem == "runtime" else [module])
            for extension, parts in zip(self.extensions, modules, strict=True):
                objects, target = [part.result() for part in parts], self.get_ext_fullpath(extension.name)
                self.compiler.link_shared_object(objects, target, extra_postargs=[openmp], target_lang="c++")

    def kernel_flags(self) -> dict[Path, list[str]]:
        """Each kernel source, and how it is optimised for any instruction set."""
        conv_flags = [*CONV_FLAGS, *(CONV_GCC_FLAGS if not IS_WINDOWS and self.accepts(CONV_GCC_FLAGS) else ())]
        levels = {}
        for source in sorted(Path("pyx/kernels").rglob("*.cpp")):
            needed = DEPTHWISE_NEEDS if source.name.startswith("depthwise") else set()
            is_conv = "conv" in source.parts
            levels[source] = [flag for flag in conv_flags if flag not in needed] if is_conv else KERNEL_FLAGS
        return levels

    def compiled_probe(self, text: str, flags: list[str]) -> list[str]:
        probe = Path(self.build_temp, "probe.cpp")
        probe.parent.mkdir(parents=True, exist_ok=True)
        probe.write_text(text)
        return self.compiler.compile([str(probe)], self.build_temp, extra_postargs=flags)

    def accepts(self, flags: list[str]) -> bool:
        try:
            self.compiled_probe("", [*flags, "-Werror"])
        except CompileError:
            return False
        return True

    def openmp_flag(self) -> str:
        """Without OpenMP's library, convdrop starts its own threads."""
        # There PyTorch brings LLVM's or Intel's OpenMP, which ends the process on meeting a second copy.
        if IS_WINDOWS or PLATFORM.startswith("macosx"):
            return "-fopenmp-simd"
        try:
            objects = self.compiled_probe(OPENMP_PROBE, ["-fopenmp"])
            target = str(Path(self.build_temp, "probe.so"))
            self.compiler.link_shared_object(objects, target, extra_postargs=["-fopenmp"], target_lang="c++")
        except (CompileError, LinkError):
            return "-fopenmp-simd"
        return "-fopenmp"

    def compiled(self, source: Path, flags: list[str]) -> str:
        flags = [*FLAGS, *flags, "-MMD"]
        command = self.compiler.compiler_so_cxx, flags, sysconfig.get_config_var("SOABI")
        folder = f"build/objects/{hashlib.sha256(repr(command).encode()).hexdigest()[:12]}"
        (target,) = self.compiler.object_filenames([str(source)], output_dir=folder)
        if self.force or not is_up_to_date(Path(target)):
            self.compiler.compile([str(source)], folder, include_dirs=INCLUDE_DIRS, extra_postargs=flags + QUIET_FLAGS)
        return str(target)


class BuildWithGpuSources(build_py):
    """Installs gpu/ inside the package, where it is compiled at run time. An editable install reads gpu/ itself."""

    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            target = Path(self.build_lib, "convdrop/_backend/cuda/kernels")
            shutil.rmtree(target, ignore_errors=True)
            shutil.copytree("gpu", target)


setup(
    ext_modules=[
        Extension(f"convdrop._native.{source.stem}", [str(source)]) for source in sorted(Path("pyx").rglob("*.pyx"))
    ],
    cmdclass={"build_ext": BuildWithKernels, "build_py": BuildWithGpuSources},
)
