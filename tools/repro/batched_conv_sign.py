"""Report 2: a convolution of non-negative operands gave negative outputs, but only in a batch."""

import argparse
from collections.abc import Iterator

import harness
import numpy as np
from harness import Finding, Setting

EXPLANATION = """
The report's data is not available, so these operands are made up to span its ranges: inputs from 1.8e-14 to 9.2e11,
weights from 0 to 7.2e-3, and biases from 1e-6 to 1.08. Its cause was never established. A transform such as the FFT can
do it: the rounding error of the largest inputs is spread over every output, with either sign.

convdrop computes each output as one chain of fused multiply-adds of its own terms. No term is negative, so no output
is, and the chain is the same in any batch.
"""


def operands(kernel: int) -> list[np.ndarray]:
    """The inputs grow from one side of the image to the other."""
    rng, channels = np.random.default_rng(kernel), 16
    v = np.geomspace(1.8e-14, 2 * 9.2e11, 24) * rng.uniform(0.2, 1, (8, channels, 12, 24))
    gamma = rng.uniform(-4e-3, 8e-3, (channels, channels, kernel, kernel))
    arrays = v.clip(1.8e-14, 9.2e11), gamma.clip(0, 7.2e-3), np.geomspace(1e-6, 1.08, channels)
    return [array.astype(np.float32) for array in arrays]


def by_fft(v: np.ndarray, gamma: np.ndarray, beta: np.ndarray) -> np.ndarray:
    size, reach = v.shape[2:], gamma.shape[-1] - 1
    images, filters = (np.fft.rfft2(each, size).astype(np.complex64) for each in (v, gamma[..., ::-1, ::-1]))
    product = np.fft.irfft2(np.einsum("nchw,ochw->nohw", images, filters), size).astype(np.float32)
    return product[..., reach:, reach:] + beta[:, None, None]


def check(setting: Setting) -> Iterator[Finding]:
    def convolve(*arrays: np.ndarray) -> np.ndarray:
        if setting.faulty:
            return by_fft(*arrays)
        return setting.m.nn.functional.conv2d(*map(setting.tensor, arrays)).cpu().numpy()

    for kernel in (1, 3, 5):
        v, *weights = operands(kernel)
        batch, alone = convolve(v, *weights), np.concatenate([convolve(sample[None], *weights) for sample in v])
        changed = np.count_nonzero(batch.view(np.uint32) != alone.view(np.uint32))
        yield Finding(f"{kernel}x{kernel}, batch of 8", f"least output {batch.min():.3g}", bool(batch.min() >= 0))
        yield Finding(f"{kernel}x{kernel}, each sample alone", f"{changed} of {batch.size} outputs change", not changed)


if __name__ == "__main__":
    harness.run(argparse.ArgumentParser(description=__doc__), check, "a float32 FFT convolution", EXPLANATION)
