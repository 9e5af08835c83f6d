"""Seeded programs that read and write tensors through chains of views.

`python tests/support/slice_programs.py FIRST END` prints a hash of each one's derivatives, to compare two versions.
"""

import hashlib
import random
import sys

import numpy as np

import convdrop as cd

SHAPES = [(6,), (4, 3), (2, 3, 4), (1, 4, 2)]


def _values(rng, shape, device):
    """Many zeros of both signs, and magnitudes whose sum depends on its order."""
    count = int(np.prod(shape))
    zeros = rng.choice([0, 0.4, 0.9])
    drawn = [
        rng.choice([0.0, -0.0, -0.0, -0.0]) if rng.random() < zeros else rng.uniform(-2, 2) / rng.choice([1, 37])
        for _ in range(count)
    ]
    return cd.from_numpy(np.array(drawn, np.float32).reshape(shape)).to(device)


def _laid_out(rng, x):
    """A copy that is no view, with its axes in any order in memory."""
    order = rng.sample(range(x.ndim), x.ndim)
    return x.permute(order).contiguous().permute([order.index(axis) for axis in range(x.ndim)]).clone()


def _item(rng, size):
    kind = rng.random()
    if kind < 0.3 and size:
        return rng.randrange(size)
    if kind < 0.55:
        return slice(None)
    first = rng.randrange(max(size, 1))
    return slice(first, None, -1) if kind < 0.65 else slice(first, rng.choice([None, first + 2]), rng.choice([1, 2]))


def _view(rng, x):
    for _ in range(rng.choice([1, 1, 2, 3])):
        kind = rng.random()
        if kind < 0.6:
            x = x[tuple(_item(rng, size) for size in x.shape[: rng.randint(1, 3)])]
        elif kind < 0.75:
            x = x.permute(rng.sample(range(x.ndim), x.ndim))
        elif kind < 0.95:
            x = x.reshape(2, -1) if x.numel() % 2 == 0 and x.numel() and rng.random() < 0.5 else x.flatten()
        else:
            x = x[None]
    return x


def derivatives(seed, device="cpu", orders=3):
    """The derivatives of one program up to some order, as arrays."""
    rng = random.Random(seed)
    leaves = [_laid_out(rng, _values(rng, rng.choice(SHAPES), device)).requires_grad_() for _ in range(2)]
    bases = [leaves[0] * leaves[0], _laid_out(rng, _values(rng, rng.choice(SHAPES), device))]
    # A base with gaps and a negative stride.
    bases.append(_values(rng, (4, 6), device)[::-1, ::2].detach())
    writable, outputs = list(bases), []
    for _ in range(rng.randint(4, 24)):
        kind, source = rng.random(), rng.choice([*leaves, *writable])
        if kind < 0.2:
            writable.append(_view(rng, rng.choice(writable)))
        elif kind < 0.55:
            part = source if rng.random() < 0.3 else _view(rng, source)
            part = part.expand(2, *part.shape) if rng.random() < 0.1 else part
            outputs.append(part if rng.random() < 0.5 else part.clone() ** 3)
        else:
            target, part = rng.choice(writable), _view(rng, source)
            target = target if rng.random() < 0.3 else _view(rng, target)
            value = part if part.shape == target.shape else part.sum() * _values(rng, target.shape, device)
            rng.choice([target.copy_, target.add_, target.sub_, target.mul_])(value.clone())
    outputs += rng.sample(writable, 2)
    inputs = [*leaves, *[each for each in rng.sample(writable, 1) if each.requires_grad]]
    found, last = [], rng.randint(1, orders)
    for order in range(1, last + 1):
        outputs = [each for each in outputs if each is not None and each.requires_grad]
        if not outputs:
            break
        cotangents = [_laid_out(rng, _values(rng, each.shape, device)) for each in outputs]
        gradients = cd.autograd.grad(outputs, inputs, cotangents, create_graph=order < last, allow_unused=True)
        found += [np.empty(0) if each is None else each.numpy(force=True) for each in gradients]
        present = [each for each in gradients if each is not None]
        outputs = [*[each * each for each in present], *[_view(rng, each) for each in present]]
    return found


def digest(seeds, device="cpu"):
    # A NaN's sign and payload are not promised.
    arrays = [np.where(array != array, np.nan, array) for seed in seeds for array in derivatives(seed, device)]
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:16]


if __name__ == "__main__":
    for each in range(*map(int, sys.argv[1:])):
        print(each, digest([each]))
