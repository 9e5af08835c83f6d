"""The random stream, in NumPy's integer and IEEE arithmetic."""

import math

import numpy as np

LOW, HALF = np.uint64(0xFFFFFFFF), np.uint64(32)


def philox(counter, key):
    a, b, c, d = np.broadcast_arrays(*(np.asarray(word, np.uint64) for word in counter))
    for turn in range(10):
        key0 = np.uint64((key[0] + turn * 0x9E3779B9) % 2**32)
        key1 = np.uint64((key[1] + turn * 0xBB67AE85) % 2**32)
        first, second = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        a, b, c, d = (second >> HALF) ^ b ^ key0, second & LOW, (first >> HALF) ^ d ^ key1, first & LOW
    return np.stack([a, b, c, d], axis=-1)


def _blocks(index, seed, call):
    return philox((index & LOW, index >> HALF, call % 2**32, call >> 32), (seed % 2**32, seed >> 32))


def dropout(x, p, seed, call=0, sample_offset=0, channels=False):
    shape = x.shape[:2] + (1,) * (x.ndim - 2) if channels else x.shape
    index = np.uint64(sample_offset * math.prod(shape[1:])) + np.arange(math.prod(shape), dtype=np.uint64)
    words = _blocks(index // np.uint64(4), seed, call)[np.arange(index.size), (index % np.uint64(4)).astype(int)]
    if p == 1:
        return np.zeros_like(x)
    with np.errstate(over="ignore"):
        scaled = x * x.dtype.type(1 / (1 - p))
    return np.where(words.reshape(shape) >= math.floor(p * 2**32), scaled, x.dtype.type(0))


def _fractions(count, seed, call, bits):
    words = _blocks(np.arange((count + 1) // 2, dtype=np.uint64), seed, call)
    return ((words[:, ::2] << HALF | words[:, 1::2]) >> np.uint64(64 - bits)) / 2.0**bits


def rand(count, dtype, seed, call=0):
    return _fractions(count, seed, call, 24 if dtype == np.float32 else 53).ravel()[:count].astype(dtype)


def randn(count, dtype, seed, call=0):
    u, v = _fractions(count, seed, call, 53).T
    mantissa, exponent = np.frexp(1 - u)
    low = mantissa < math.sqrt(0.5)
    mantissa, exponent = np.where(low, 2 * mantissa, mantissa), exponent - low
    z, series = (mantissa - 1) / (mantissa + 1), 0
    for n in range(21, 0, -2):
        series = series * (z * z) + 1 / n
    radius = np.sqrt(0 - 2 * (2 * z * series + exponent * 0.6931471805599453))

    quarter = (v * 4 + 0.5).astype(int)
    angle, cosine, sine = (v * 4 - quarter) * (math.pi / 2), 1, 1
    for n in range(16, 0, -2):
        cosine = 1 - cosine * (angle * angle) * (1 / (n * (n - 1)))
        sine = 1 - sine * (angle * angle) * (1 / (n * (n + 1)))
    sine = sine * angle
    x, y = (
        np.choose(quarter % 4, [cosine, -sine, -cosine, sine]),
        np.choose(quarter % 4, [sine, cosine, -sine, -cosine]),
    )
    return np.stack([radius * x, radius * y], axis=-1).ravel()[:count].astype(dtype)
