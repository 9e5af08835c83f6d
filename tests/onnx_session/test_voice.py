"""A Piper voice speaks."""

import wave

import numpy as np
import pytest

from cases import python
from convdrop._native import runtime
from examples import TOOLS, imported
from onnx_models import peer, session

SPEAK = imported("examples/speak.py")
LAST_LINE = "seconds=3.02 sha256=f3d5651ecb9b87d39f87d7f7b17046d93ebb58672c6ad9f558c55d63745b096a"
WITHOUT_PYTORCH = (
    "import runpy, sys; sys.modules['torch'] = sys.modules['onnxruntime'] = None; "
    "runpy.run_path(sys.argv.pop(1), run_name='__main__')"
)


@pytest.fixture(scope="module")
def voice():
    try:
        return SPEAK.download()
    except OSError as error:
        pytest.skip(f"the voice cannot be downloaded: {error}")


def test_without_noise_it_is_onnx_runtimes_sound(voice):
    feed = SPEAK.feed_for(SPEAK.config_of(voice), SPEAK.SENTENCE, 0)
    running, (expected,) = session(voice), peer(voice).run(None, feed)
    # The third run is frozen.
    first, *later = (running.run(None, feed)[0] for _ in range(4))
    np.testing.assert_allclose(first, expected, 0, 1e-3, strict=True)
    assert all(np.array_equal(each, first) for each in later)


@pytest.mark.parametrize(("isa", "count"), list(zip(runtime.available_isas(), [1, 3, 2], strict=False)))
def test_a_seed_gives_one_waveform_without_pytorch(voice, isa, count, tmp_path):
    arguments = TOOLS / "examples/speak.py", tmp_path / "a.wav", "--voice", voice
    result = python("-c", WITHOUT_PYTORCH, *arguments, CONVDROP_ISA=isa, OMP_NUM_THREADS=str(count))
    assert result.stdout.splitlines() == [LAST_LINE], result.stderr
    with wave.open(str(tmp_path / "a.wav")) as sound:
        samples = np.frombuffer(sound.readframes(sound.getnframes()), np.int16)
        assert round(len(samples) / sound.getframerate(), 2) == 3.02
    assert samples.max() > 3000
