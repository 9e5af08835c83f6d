"""What setup.py makes of the sources, and of the platforms that CI does not run on."""

import os
import platform
import runpy
import sys
import sysconfig
from pathlib import Path

import pytest
import setuptools

ROOT = Path(__file__).parents[2]
X86, ARM = ["avx512", "avx2", "scalar"], ["neon", "scalar"]


@pytest.fixture
def setup_on(monkeypatch):
    """Gives the names of setup.py, as they are on that platform. It builds nothing."""

    def load(name, machine="arm64", **environment):
        monkeypatch.setattr(os, "environ", environment)
        monkeypatch.setattr(sysconfig, "get_platform", lambda: name)
        monkeypatch.setattr(platform, "machine", lambda: machine)
        monkeypatch.setattr(setuptools, "setup", lambda **_: None)
        return runpy.run_path(str(ROOT / "setup.py"))

    return load


@pytest.mark.parametrize(
    ("name", "environment", "target", "isas"),
    [
        ("macosx-10.13-universal2", {}, "macosx-10.13-arm64", ARM),
        ("macosx-10.13-universal2", {"ARCHFLAGS": "-arch x86_64"}, "macosx-10.13-x86_64", X86),
        ("macosx-14.0-arm64", {}, "macosx-14.0-arm64", ARM),
        ("win-amd64", {}, "win-amd64", X86),
    ],
)
def test_a_laptop_gets_its_vector_kernels_and_no_second_openmp(setup_on, name, environment, target, isas):
    names = setup_on(name, **environment)
    assert (names["PLATFORM"], list(names["chosen_isas"]())) == (target, isas)
    assert names["BuildWithKernels"](setuptools.Distribution()).openmp_flag() == "-fopenmp-simd"


@pytest.mark.parametrize(
    ("name", "environment", "advice"),
    [
        ("macosx-11.0-universal2", {"ARCHFLAGS": "-arch arm64 -arch x86_64"}, "Name one in ARCHFLAGS"),
        ("win32", {}, "Use a 64-bit Python"),
        ("mingw_x86_64_ucrt", {}, "from python.org"),
    ],
)
def test_a_platform_that_cannot_work_is_a_clear_error(setup_on, name, environment, advice):
    with pytest.raises(SystemExit, match=advice):
        setup_on(name, **environment)


def test_windows_without_its_compiler_is_a_clear_error(setup_on, monkeypatch):
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(SystemExit, match=r"cannot be built by MSVC or GCC.*ziglang"):
        setup_on("win-amd64")["WindowsClang"]([], [])


def test_cython_sees_exactly_the_sources_of_the_tree(setup_on, monkeypatch, tmp_path):
    staged_sources = setup_on("linux-x86_64")["staged_sources"]
    monkeypatch.chdir(tmp_path)
    Path("pyx/ops").mkdir(parents=True)
    Path("pyx/old.pxd").touch()
    staged_sources()
    Path("pyx/old.pxd").rename("pyx/ops/new.pxd")
    assert [copy.name for copy in staged_sources().glob("*.pxd")] == ["new.pxd"]
    Path("pyx/new.pxd").touch()
    with pytest.raises(SystemExit, match="would be one module"):
        staged_sources()
