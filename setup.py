"""Builds pyx/ as convdrop._native, with one copy of the micro-kernels for each instruction set."""

import os
import shutil
import sysconfig
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py
from setuptools.errors import CompileError, LinkError

INCLUDE_DIRS = ["pyx/kernels", "convdrop/include"]
HEADERS = sorted(str(path) for folder in INCLUDE_DIRS for path in Path(folder).glob("*.h"))

# None of these may change a value. They follow the user's CXXFLAGS, and undo any that would.
FLAGS = ["-std=c++17", "-g0", "-fno-fast-math", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"]

X86 = {
    "avx512": ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx2", "-mfma"],
    "avx2": ["-mavx2", "-mfma"],
}
ARM: dict[str, list[str]] = {"neon": []}
ISAS = {
    **{"x86_64": X86, "aarch64": ARM, "arm64": ARM}.get(sysconfig.get_platform().rpartition("-")[2], {}),
    "scalar": [],
}


class BuildWithKernels(build_ext):
    """Links the micro-kernels into `runtime`. Each needs flags of its own, which an Extension cannot give."""

    def build_extensions(self) -> None:
        self.parallel = self.parallel or os.cpu_count()
        self.openmp = self.openmp_flag()
        for extension in self.extensions:
            extension.extra_compile_args = [*extension.extra_compile_args, self.openmp]
            extension.extra_link_args = [self.openmp]
        self.check_extensions_list(self.extensions)
        (runtime,) = [extension for extension in self.extensions if extension.name.endswith(".runtime")]
        # One queue, so that the modules fill the cores while the slowest kernels compile.
        with ThreadPoolExecutor(self.parallel) as pool:
            kernels = pool.map(self.compile_kernels, ISAS)
            modules = pool.map(self.build_extension, [each for each in self.extensions if each is not runtime])
            runtime.extra_objects = list(kernels)
            runtime.depends = [*runtime.depends, *runtime.extra_objects]
            self.build_extension(runtime)
            list(modules)

    def openmp_flag(self) -> str:
        probe = Path(self.build_temp, "probe.cpp")
        probe.parent.mkdir(parents=True, exist_ok=True)
        probe.write_text("#include <omp.h>\nint main() { return omp_get_max_threads(); }\n")
        try:
            objects = self.compiler.compile([str(probe)], self.build_temp, extra_postargs=["-fopenmp"])
            self.compiler.link_shared_object(
                objects, str(probe.with_suffix(".so")), extra_postargs=["-fopenmp"], target_lang="c++"
            )
        except (CompileError, LinkError):
            warnings.warn("The compiler has no OpenMP, so convdrop will run on one thread.", stacklevel=1)
            return "-fopenmp-simd"
        return "-fopenmp"

    def compile_kernels(self, isa: str) -> str:
        source = f"pyx/kernels/{isa}.cpp"
        (target,) = self.compiler.object_filenames([source], output_dir=self.build_temp)
        newest = max(os.path.getmtime(path) for path in (source, *HEADERS))
        if self.force or not os.path.exists(target) or os.path.getmtime(target) < newest:
            flags = [*FLAGS, self.openmp, "-O3", *ISAS[isa]]
            self.compiler.compile([source], self.build_temp, include_dirs=INCLUDE_DIRS, extra_postargs=flags)
        return str(target)


class BuildWithGpuSources(build_py):
    """Installs gpu/ inside the package, where it is compiled at run time. An editable install reads gpu/ itself."""

    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            target = Path(self.build_lib, "convdrop/_backend/cuda/kernels")
            shutil.rmtree(target, ignore_errors=True)
            shutil.copytree("gpu", target)


def extensions() -> list[Extension]:
    # Cython finds a cimported module by its package path, so give it the sources under that path.
    root = Path("build/cython")
    staged = root / "convdrop/_native"
    staged.mkdir(parents=True, exist_ok=True)
    for package in (staged.parent, staged):
        (package / "__init__.py").touch()
    for source in Path("pyx").glob("*.p[xy][dx]"):
        shutil.copy2(source, staged)
    # These only compute indices. Vectorising their small structs stalls on store forwarding.
    modules = [
        Extension(
            f"convdrop._native.{source.stem}",
            [str(staged / source.name)],
            include_dirs=INCLUDE_DIRS,
            depends=HEADERS,
            language="c++",
            extra_compile_args=[*FLAGS, "-O2", "-fno-tree-vectorize"],
        )
        for source in sorted(Path("pyx").glob("*.pyx"))
    ]
    directives = {"language_level": 3, "cdivision": True, "auto_pickle": False}
    return list(cythonize(modules, include_path=[str(root)], compiler_directives=directives, quiet=True))


setup(ext_modules=extensions(), cmdclass={"build_ext": BuildWithKernels, "build_py": BuildWithGpuSources})
