"""Other libraries' programs, with no edit, give one hash here and on a played older machine.

The slow ones need `pip install transformers diffusers` and `pip install --no-deps monai compressai scipy einops
pytorch-msssim`.
"""

from importlib.util import find_spec

import pytest

import whole_programs
from cases import python
from convdrop._native import runtime

OLDER_MACHINE = {
    "CONVDROP_ISA": runtime.available_isas()[:2][-1],
    "ATEN_CPU_CAPABILITY": "default",
    "OMP_NUM_THREADS": "1",
    "GLIBC_TUNABLES": "glibc.cpu.hwcaps=-FMA,-AVX2_Usable,-FMA_Usable",
}
LIBRARIES = {"hyperprior": "compressai", "segmentation": "monai", "diffusion": "diffusers"}
LIBRARIES |= dict.fromkeys(["speech", "vocoder", "whisper"], "transformers")


@pytest.mark.parametrize("name", ["recogniser", *[pytest.param(name, marks=pytest.mark.slow) for name in LIBRARIES]])
def test_a_program_passes_strict_and_has_one_hash_where_plain_pytorch_has_two(name):
    if name in LIBRARIES and find_spec(LIBRARIES[name]) is None:
        pytest.skip(f"it needs {LIBRARIES[name]}")

    def hashes(*command):
        results = [python(*command, whole_programs.__file__, name, **machine) for machine in ({}, OLDER_MACHINE)]
        assert [each.stderr for each in results if each.returncode] == []
        return {each.stdout.splitlines()[-1] for each in results}

    assert (len(hashes("-m", "convdrop", "run", "--strict")), len(hashes())) == (1, 2)
