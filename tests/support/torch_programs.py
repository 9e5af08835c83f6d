"""Seeded random programs of routed operations, and their results with two derivatives."""

import random

import torch
import torch.nn.functional as F

import convdrop.torch as bridge

LAYOUTS = ("row-major", "channels-last", "permuted", "sliced")


def laid_out(values, layout, rng):
    """A leaf with these values."""
    rank = values.dim()
    order = list(range(rank))
    if layout == "channels-last" and rank > 2:
        order = [0, *order[2:], 1]
    elif layout != "row-major":
        rng.shuffle(order)
    step = 2 if layout == "sliced" else 1
    whole = torch.full([values.shape[axis] * step for axis in order], torch.nan, dtype=values.dtype)
    view = whole[(slice(None, None, step),) * rank].permute([order.index(axis) for axis in range(rank)])
    return view.copy_(values).detach()


class Program:
    """Draws its steps as it runs. What it draws depends on the seed alone, and the leaves' strides on `layout`."""

    def __init__(self, seed, layout):
        self.rng, self.layout, self.layout_rng = random.Random(seed), layout, random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.dtype = self.rng.choice([torch.float32, torch.float32, torch.float64])
        self.leaves, self.steps = [], []
        large = self.rng.random() < 0.02  # enough for several threads
        sizes = [(2, 3), (8, 16), (24, 33), (31, 40)] if large else [(1, 2, 3), (1, 2, 4, 6), (2, 3, 5), (2, 4, 7)]
        shape = [self.rng.choice(each) for each in sizes]
        self.values = [self.leaf(*shape, needs=1) for _ in range(self.rng.randint(1, 2))]

    def noise(self, *shape):
        values = torch.randint(-(2**20), 2**20, shape, generator=self.generator).to(self.dtype) * 1.37e-6
        return laid_out(values, self.layout, self.layout_rng)

    def leaf(self, *shape, needs=0.8):
        tensor = self.noise(*shape)
        if self.rng.random() < needs:
            self.leaves.append(tensor.requires_grad_())
        return tensor

    def number(self, *choices):
        """A Python number, or a 0-D tensor in its place."""
        value = self.rng.choice(choices)
        return torch.tensor(value) if self.rng.random() < 0.4 else value

    def axis(self):
        return self.number(0, 1, 2, 3, -1)

    def partner(self, x):
        """An earlier value of that shape, or a new leaf that broadcasts to it."""
        earlier = [each for each in self.values if each.shape == x.shape]
        if self.rng.random() < 0.5 and earlier:
            return self.rng.choice(earlier)
        return self.leaf(*[self.rng.choice([size, size, 1]) for size in x.shape][self.rng.randrange(5) :])

    def call(self, function, **arguments):
        """Passes the first few by position, and the rest by keyword."""
        count, pairs = self.rng.randint(0, len(arguments)), list(arguments.items())
        return function(*[value for _, value in pairs[:count]], **dict(pairs[count:]))

    def results(self):
        for _ in range(self.rng.randint(2, 5)):
            name = self.rng.choice(list(STEPS))
            self.steps.append(name)
            x = self.rng.choice(self.values[-2:])
            self.values.append(STEPS[name](self, x) if x.numel() < 50_000 else x[:2, :6, :30, :30])
        found = list(self.values[-2:])
        for order in (1, 2):
            terms = [(y * y * self.noise(*y.shape)).mean() for y in found[-len(self.leaves) - 2 :] if y.requires_grad]
            found += torch.autograd.grad(sum(terms), self.leaves, create_graph=order == 1, materialize_grads=True)
        return found


def run(seed, layout, strict=True):
    """The names of the steps, and the results."""
    torch.manual_seed(seed)
    program = Program(seed, layout)
    with bridge.enabled(strict=strict):
        return program.steps, program.results()


def convolution(p, x):
    groups = p.rng.choice([1, x.shape[1]])
    weight = p.leaf(groups * p.rng.choice([1, 2]), x.shape[1] // groups, *[p.rng.choice([1, 3])] * 2)
    options = {"stride": p.number(1, 1, 2), "padding": p.number(1, 2), "dilation": 1, "groups": groups}
    return p.call(F.conv2d, input=x, weight=weight, bias=p.leaf(len(weight)), **options)


def in_place(p, x):
    y = x * 1.5
    return p.rng.choice(
        [
            lambda: y.add_(p.partner(x), alpha=p.number(1, 0.3)),
            lambda: y.mul_(p.partner(x)),
            lambda: y.div_(p.partner(x).abs() + 1),
            lambda: y.addcmul_(x, p.partner(x), value=p.number(0.5)),
            lambda: y.lerp_(p.partner(x), p.number(0.25)),
            lambda: F.leaky_relu(y, p.number(0.1), inplace=True),
            lambda: F.silu(y, inplace=True),
            lambda: F.relu6(y, inplace=True).sub_(1),
            lambda: F.dropout(y, p.number(0.25), inplace=True),
            lambda: (y[:, :1].tanh_(), y)[1],
            y.relu_,
        ]
    )()


def shared_copy(p, x):
    """The copy has two users, and its source a later one."""
    y = x.contiguous() if p.rng.random() < 0.5 else x.to(memory_format=torch.channels_last)
    return y.tanh() + y.square() + x.sigmoid()


def attention(p, x):
    key, value = (p.rng.choice([x, p.leaf(*x.shape)]) for _ in range(2))
    return F.scaled_dot_product_attention(x, key, value=value, is_causal=p.rng.random() < 0.3)


def pool(function):
    return lambda p, x: p.call(function, input=x, kernel_size=p.number(2, 3), stride=p.number(1, 2), padding=1)


def unary(function):
    return lambda p, x: function(x)


def binary(function):
    return lambda p, x: p.call(function, input=x, other=p.partner(x))


def reduction(function):
    return lambda p, x: x + p.call(function, input=x, dim=p.axis(), keepdim=True)


STEPS = {
    "conv2d": convolution,
    "conv_transpose2d": lambda p, x: F.conv_transpose2d(x, weight=p.leaf(x.shape[1], 2, 2, 3), stride=p.number(1, 2)),
    "linear": lambda p, x: p.call(F.linear, input=x, weight=p.leaf(4, x.shape[-1]), bias=p.leaf(4)),
    "gram": lambda p, x: x @ x.transpose(-1, -2),
    "matmul": lambda p, x: torch.matmul(x, other=p.leaf(*x.shape[p.rng.randrange(3) : 2], x.shape[3], 3)),
    "matmul from the left": lambda p, x: p.leaf(3, x.shape[2]) @ x,
    "bmm": lambda p, x: torch.baddbmm(p.leaf(2), x[0], p.leaf(x.shape[1], x.shape[3], 2), beta=p.number(0.5))[None],
    "attention": attention,
    "batch_norm": lambda p, x: (
        torch.batch_norm(x, *[p.leaf(x.shape[1]) for _ in "wb"], None, None, True, 0.1, 0.1, False)
        if x[:, 0].numel() > 1
        else x
    ),
    "group_norm": lambda p, x: torch.group_norm(x, p.number(1, x.shape[1]), weight=p.leaf(x.shape[1]), eps=0.1),
    "layer_norm": lambda p, x: F.layer_norm(x, x.shape[2:], p.leaf(*x.shape[2:]), eps=p.number(0.1)),
    "rms_norm": lambda p, x: F.rms_norm(x, x.shape[3:], weight=p.leaf(x.shape[3]), eps=0.1),
    "normalize": lambda p, x: F.normalize(x, dim=p.rng.randrange(4)),
    "max_pool2d": pool(F.max_pool2d),
    "avg_pool2d": pool(F.avg_pool2d),
    "adaptive_avg_pool2d": lambda p, x: F.adaptive_avg_pool2d(x, p.rng.choice([1, 2, (3, 2)])),
    "interpolate": lambda p, x: F.interpolate(x, scale_factor=p.rng.choice([1, 2, 1.1, 1.5])),
    "pad": lambda p, x: F.pad(x, (1, 0, 0, 1), mode=p.rng.choice(["constant", "replicate", "circular"])),
    "dropout": lambda p, x: p.call(p.rng.choice([F.dropout, F.dropout2d]), input=x, p=p.number(0.25)),
    "in place": in_place,
    "shared copy": shared_copy,
    "add": lambda p, x: torch.add(x, other=p.partner(x), alpha=p.number(1, 0.3)),
    **{each.__name__: binary(each) for each in (torch.sub, torch.mul, torch.maximum, torch.min)},
    "div": lambda p, x: x / (p.partner(x).square() + 1),
    "pow": lambda p, x: p.call(torch.pow, input=x.abs() + 0.5, exponent=p.number(2, 0.7, -1)),
    "clamp": lambda p, x: x.clamp(min=p.partner(x)),
    "where": lambda p, x: p.call(torch.where, condition=x > 0, input=x, other=p.partner(x)),
    "addcdiv": lambda p, x: torch.addcdiv(x, p.partner(x), tensor2=x.abs() + 1, value=p.number(0.5)),
    "prelu": lambda p, x: p.call(F.prelu, input=x, weight=p.leaf(x.shape[1])),
    "hardtanh": lambda p, x: p.call(F.hardtanh, input=x, min_val=p.number(-0.5), max_val=p.number(0.75)),
    "softplus": lambda p, x: p.call(F.softplus, input=x, beta=p.number(2.0)),
    **{each.__name__: unary(each) for each in (F.relu, F.gelu, F.elu, F.mish, F.hardswish, torch.tanh, torch.erf)},
    **{each.__name__: reduction(each) for each in (torch.sum, torch.mean, torch.amax, torch.logsumexp)},
    "var": lambda p, x: x * torch.var(x, dim=p.axis(), correction=p.number(0), keepdim=True),
    "norm": lambda p, x: x / (x.norm(dim=1, keepdim=True) + 1),
    "softmax": lambda p, x: p.call(p.rng.choice([torch.softmax, torch.log_softmax]), input=x, dim=p.axis()),
    "loss": lambda p, x: x * p.rng.choice([F.mse_loss, F.smooth_l1_loss])(x, p.leaf(*x.shape)),
    "cross_entropy": lambda p, x: x * F.cross_entropy(x, x.argmax(1)),
    "expand": lambda p, x: x[:, :1].expand(size=x.shape),
    "repeat": lambda p, x: x.repeat(repeats=(1, p.number(1, 2), 1, 1)),
    "permute": lambda p, x: x.permute(p.rng.sample(range(4), 4)),
    "reshape": lambda p, x: x.reshape(x.shape[0], -1, x.shape[1], 1),
    "cat": lambda p, x: torch.cat([x, x.flip(2)], 1),
    "operator": lambda p, x: torch.ops.aten.add.Scalar(torch.ops.aten._softmax.default(x, 1, False), 2, 0.5),
}
