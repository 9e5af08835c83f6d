"""Speaks a sentence with the Piper voice en_US-ljspeech-medium, and writes a WAV file. It needs no PyTorch.

The voice is from rhasspy/piper-voices on Hugging Face (MIT licence), and was trained on LJ Speech (public domain).
"""

import argparse
import hashlib
import json
import sys
import wave
from pathlib import Path
from typing import Any

import numpy as np

import convdrop.onnx as ort

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
# "The same words give the same sound on every machine."
SENTENCE = "ðə sˈeɪm wˈɜːdz ɡˈɪv ðə sˈeɪm sˈaʊnd ˌɒn ˈɛvɹɪ məʃˈiːn."  # noqa: RUF001


def download() -> Path:
    from huggingface_hub import hf_hub_download

    hf_hub_download("rhasspy/piper-voices", f"{VOICE}.json")
    return Path(hf_hub_download("rhasspy/piper-voices", VOICE))


def config_of(voice: Path) -> dict[str, Any]:
    return json.loads(Path(f"{voice}.json").read_bytes())


def feed_for(config: dict[str, Any], phonemes: str, noise: float) -> dict[str, np.ndarray]:
    """A pad follows each phoneme, between the marks for the start and the end."""
    table, usual = config["phoneme_id_map"], config["inference"]
    if unknown := sorted(set(phonemes) - table.keys()):
        raise ValueError(f"the voice has no phonemes {unknown}. Pass what `espeak-ng -q --ipa` prints")
    ids = [number for symbol in f"^{phonemes}" for number in table[symbol] + table["_"]] + table["$"]
    scales = [usual["noise_scale"] * noise, usual["length_scale"], usual["noise_w"] * noise]
    return {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": np.array(scales, np.float32)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the WAV file to write")
    parser.add_argument("--phonemes", default=SENTENCE, help="in IPA, as `espeak-ng -q --ipa TEXT` prints them")
    parser.add_argument("--voice", type=Path, help="an .onnx file with its .onnx.json (default: download one)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--noise", type=float, default=1, help="times the voice's own noise scales")
    options = parser.parse_args()
    try:
        voice = options.voice or download()
        config, session = config_of(voice), ort.InferenceSession(voice)
        feed = feed_for(config, " ".join(options.phonemes.split()), options.noise)
        samples = session.run(None, feed, ort.RunOptions(seed=options.seed))[0].ravel()
        with options.output.open("wb") as file, wave.open(file, "wb") as sound:
            sound.setparams((1, 2, config["audio"]["sample_rate"], 0, "NONE", ""))
            sound.writeframes((samples.clip(-1, 1) * 32767).round().astype(np.int16).tobytes())
    except (OSError, ValueError) as error:
        sys.exit(f"speak: {error}")
    print(f"seconds={len(samples) / config['audio']['sample_rate']:.2f} sha256={hashlib.sha256(samples).hexdigest()}")


if __name__ == "__main__":
    main()
