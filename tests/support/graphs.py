"""Seeded random functions of two images, with views, writes in place, shared values and several results.

Each is written once, for whichever of convdrop and PyTorch is passed as `m`. Nothing in one depends on the batch size.
"""

import numpy as np

from cases import pick


def input_shape(seed, batch):
    rng = np.random.default_rng([seed, 0])
    rank = pick(rng, [1, 2, 2, 2, 3])
    return (batch, pick(rng, [3, 8, 8, 16, 20]), *[int(rng.integers(3, [0, 40, 13, 6][rank])) for _ in range(rank)])


class _Builder:
    def __init__(self, seed, m, inputs):
        self.rng, self.m, self.f = np.random.default_rng([seed, 1]), m, m.nn.functional
        self.values, self.rank = list(inputs), inputs[0].ndim - 2
        self.dtype = np.float32 if inputs[0].dtype == m.float32 else np.float64

    def pick(self, choices):
        return pick(self.rng, choices)

    def integer(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def constant(self, *shape, scale=1.0):
        return self.m.from_numpy((self.rng.standard_normal(shape) * scale).astype(self.dtype))

    def by_channel(self, x):
        return self.constant(x.shape[1], *[1] * self.rank)

    def partner(self, x):
        alike = [each for each in self.values if each.shape[1:] == x.shape[1:]]
        return self.pick([self.pick(alike)] * 3 + [self.by_channel(x), self.constant(*x.shape[1:]), 0.75])

    def ranked(self, name):
        return getattr(self.f, f"{name}{self.rank}d")

    def convolution(self, x):
        channels, groups = x.shape[1], self.pick([1, 1, x.shape[1]])
        out_channels = self.pick([2, 8, 16, 24, channels]) if groups == 1 else channels
        kernel, stride, dilation = self.pick([1, 1, 2, 3, 3, 3, 5]), self.pick([1, 1, 2]), self.pick([1, 1, 1, 2])
        padding = max(self.pick([0, kernel // 2]), (dilation * (kernel - 1) + 2 - min(x.shape[2:])) // 2)
        weight = self.constant(out_channels, channels // groups, *[kernel] * self.rank, scale=0.2)
        if self.rng.random() < 0.02:
            weight[(0,) * weight.ndim] = np.inf
        bias = self.pick([None, self.constant(out_channels)])
        return self.ranked("conv")(x, weight, bias, stride, padding, dilation, groups)

    def transposed(self, x):
        kernel, out_channels = self.pick([2, 3, 4]), self.pick([3, 8, 16])
        weight = self.constant(x.shape[1], out_channels, *[kernel] * self.rank, scale=0.2)
        stride = 2 if max(x.shape[2:]) < 10 and self.rank < 3 else 1
        return self.ranked("conv_transpose")(x, weight, self.constant(out_channels), stride, (kernel - 1) // 2)

    def padded(self, x):
        mode = self.pick(["constant"] * 4 + ["replicate"])
        widths = self.pick([[0, 1] * self.rank, [1, 1] * self.rank, [self.integer(0, 3) for _ in range(2 * self.rank)]])
        x = self.f.pad(x, widths, mode, self.pick([0.0] * 4 + [-0.0, 1.5]) if mode == "constant" else None)
        if self.rng.random() < 0.2:
            self.values.append(x)
        return self.convolution(x) if self.rng.random() < 0.85 else x

    def batch_norm(self, x):
        mean, variance, weight, bias = (self.constant(x.shape[1]) for _ in range(4))
        return self.f.batch_norm(x, mean, variance.abs(), self.pick([weight, None]), self.pick([bias, None]))

    def group_norm(self, x):
        groups = self.pick([each for each in (1, 2, 4, x.shape[1]) if x.shape[1] % each == 0])
        return (
            self.f.group_norm(x, groups, self.constant(x.shape[1]), self.constant(x.shape[1]))
            if max(x.shape[2:]) > 1
            else x
        )

    def activation(self, x):
        f = self.f
        return self.pick(
            [
                f.relu,
                f.relu,
                f.gelu,
                f.leaky_relu,
                self.m.tanh,
                lambda x: x.clamp(0, 6),
                lambda x: x * x.sigmoid(),
                lambda x: (x + 3).clamp(0, 6) * x / 6,
                lambda x: self.m.where(x > 0.1, x, -x),
                lambda x: x.softmax(1),
            ]
        )(x)

    def arithmetic(self, x):
        other = self.partner(x)
        return self.pick([lambda: x + other, lambda: other + x, lambda: x * other, lambda: other - x])()

    def block(self, x):
        y = self.batch_norm(self.convolution(x))
        return self.activation(y + x if y.shape == x.shape else y)

    def in_place(self, x):
        # A copy of the source, since PyTorch refuses one that overlaps its target.
        target, other = self.pick([x, x, self.view(x)]), self.partner(x)
        if target.shape == x.shape and self.rng.random() < 0.6:
            self.pick([target.add_, target.mul_])(other if isinstance(other, float) else other.clone())
        else:
            self.pick([target.relu_, lambda: target.mul_(0.5), lambda: target.fill_(0.25)])()
        return x

    def view(self, x):
        axis = self.integer(1, x.ndim - 1)
        start = self.integer(0, (x.shape[axis] - 1) // 2)
        part = (slice(None),) * axis + (slice(start, None, self.pick([1, 1, 2])),)
        return self.pick([x[part], x[part], x.transpose(2, -1), x.transpose(1, 2)])

    def copy(self, x):
        return self.pick([x.clone, x.contiguous, lambda: x.flip(-1), lambda: x.flatten(1).reshape(x.shape)])()

    def concatenated(self, x):
        axis = self.pick([1, 1, 1, x.ndim - 1])
        rest = [each for each in range(1, x.ndim) if each != axis]
        fitting = [each for each in self.values if all(each.shape[at] == x.shape[at] for at in rest)]
        parts = [x, *[self.pick(fitting) for _ in range(self.integer(1, 2))]]
        return self.m.cat(parts[::-1], axis) if x.shape[axis] < 40 else x

    def assigned(self, x):
        whole = self.pick([self.m.zeros_like, lambda x: self.m.ones_like(x) * self.by_channel(x)])(x)
        whole[:, ::2] = x[:, ::2]
        return whole

    def pooled(self, x):
        if min(x.shape[2:]) < 3 or self.rng.random() < 0.3:
            return x * self.ranked("adaptive_avg_pool")(x, 1).sigmoid()
        return self.ranked(self.pick(["max_pool", "avg_pool"]))(x, 3, self.pick([1, 2]), 1)

    def linear(self, x):
        out_channels = self.pick([8, 24, x.shape[1]])
        y = self.f.linear(x.permute(0, *range(2, x.ndim), 1), self.constant(out_channels, x.shape[1], scale=0.3))
        y = self.pick([self.f.gelu, lambda y: y * self.constant(out_channels), lambda y: y])(y)
        y = y.permute(0, x.ndim - 1, *range(1, x.ndim - 1))
        return y + x if y.shape == x.shape else y

    def attention(self, x):
        rows = x.flatten(2)
        return (rows @ (rows.transpose(1, 2) @ rows * 0.1).softmax(-1)).reshape(x.shape) if rows.shape[2] < 100 else x

    def run(self):
        kinds = [self.convolution, self.block, self.padded, self.activation, self.arithmetic, self.in_place] * 2
        kinds += [self.transposed, self.batch_norm, self.group_norm, self.view, self.copy, self.concatenated]
        kinds += [self.assigned, self.pooled, self.linear, self.attention]
        for _ in range(self.integer(3, 12)):
            self.values.append(
                self.pick(kinds)(self.values[-1] if self.rng.random() < 0.75 else self.pick(self.values))
            )
        last = self.values[-1]
        return self.pick([last, last, last.flatten(1) * 2]), *[
            self.pick(self.values) for _ in range(self.pick([0, 0, 1, 2]))
        ]


def random_function(seed, m):
    return lambda x, y: _Builder(seed, m, (x, y)).run()
