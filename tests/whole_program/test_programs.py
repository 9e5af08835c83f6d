"""Other libraries' programs, with no edit, give one hash here and on a played older machine."""

from importlib.util import find_spec

import pytest
from huggingface_hub import hf_hub_download

from cases import python
from convdrop._native import runtime
from examples import TOOLS

OLDER_MACHINE = {
    "CONVDROP_ISA": "avx2" if "avx2" in runtime.available_isas() else "scalar",
    "ATEN_CPU_CAPABILITY": "default",
    "OMP_NUM_THREADS": "1",
    "GLIBC_TUNABLES": "glibc.cpu.hwcaps=-FMA,-AVX2_Usable,-FMA_Usable",
}
LIBRARIES = {"hyperprior": "compressai", "segmentation": "monai", "diffusion": "diffusers", "recogniser": "torch"}
LIBRARIES |= dict.fromkeys(["speech", "vocoder", "whisper"], "transformers")
ROUTED = "-m", "convdrop", "run", "--strict"


def hashes(command, name, *arguments):
    if find_spec(LIBRARIES[name]) is None:
        pytest.skip(f"it needs {LIBRARIES[name]}")
    if name == "whisper":
        try:
            hf_hub_download("openai/whisper-tiny", "model.safetensors")
        except OSError as error:
            pytest.skip(f"Whisper's weights cannot be downloaded: {error}")
    results = [
        python(*command, TOOLS / "bench/workloads/programs.py", name, *arguments, **each)
        for each in ({}, OLDER_MACHINE)
    ]
    assert [each.stderr for each in results if each.returncode] == []
    return {each.stdout.splitlines()[-1] for each in results}


@pytest.mark.early
@pytest.mark.parametrize("name", LIBRARIES)
def test_a_program_passes_strict_and_has_one_hash(name, tmp_path):
    # The second run of the codec decompresses the first one's bitstream.
    assert len(hashes(ROUTED, name, *[tmp_path / "bitstream"] * (name == "hyperprior"))) == 1


@pytest.mark.parametrize(
    "name", ["recogniser", *[pytest.param(name, marks=pytest.mark.slow) for name in LIBRARIES if name != "recogniser"]]
)
def test_plain_pytorch_gives_it_two(name):
    assert len(hashes((), name)) == 2
