"""PyTorch's random functions, with the same numbers on every machine and in every layout.

PyTorch's uniform fractions on the CPU are already that, in row-major order, and are kept. Any other draw takes one
integer from PyTorch's generator, as the seed of a stream of convdrop's.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from convdrop import _distributions
from convdrop._backend import active_trace
from convdrop._functions.factorizations import qr
from convdrop._random import Generator
from convdrop.torch import _compat
from convdrop.torch._calls.autograd import is_recorded, run
from convdrop.torch._calls.binding import Arguments, Options, as_numbers
from convdrop.torch._calls.half import WIDE
from convdrop.torch._calls.route import Route, call, is_dense
from convdrop.torch._crossing import DTYPES
from convdrop.torch._record.recorder import recorder
from convdrop.torch._rewrites.registry import REWRITES, Rewrite
from convdrop.torch._table.streams import draw_seed, may_be_replayed_unrouted


def _draws(*names: str) -> Callable[[Rewrite], Rewrite]:
    def register(function: Rewrite) -> Rewrite:
        def rewrite(inside: Rewrite, arguments: Arguments, options: Options) -> Any:
            # Whatever traces or transforms a draw must see PyTorch's own.
            is_frozen = (trace := active_trace()) is not None and not trace.keeps_draws
            if is_frozen or _compat.is_tracing() or _compat.is_transforming() or may_be_replayed_unrouted():
                return NotImplemented
            return function(*arguments, **options)

        REWRITES.update(dict.fromkeys(names, rewrite))
        return function

    return register


def _is_drawable(tensor: torch.Tensor, needs_floats: bool = True) -> bool:
    is_real = tensor.is_floating_point() or not (needs_floats or tensor.is_complex())
    return is_dense(tensor) and is_real and (tensor.is_cpu or tensor.is_cuda)


def _computed(function: Callable[..., Any], operand: torch.Tensor, *arguments: Any) -> torch.Tensor:
    def compute() -> torch.Tensor:
        result: torch.Tensor = run(lambda variable: [function(variable, *arguments)], [operand])[0]
        return result

    if _compat.dispatch_mode_count() and (watching := recorder()):
        named = dict(zip(inspect.signature(function).parameters, (operand, *arguments), strict=False))
        named.pop("like", None)
        return watching.routed(function.__name__, (), named, compute)  # type: ignore[no-any-return]
    return compute()


def _seeded(function: Callable[..., Any], like: torch.Tensor, generator: Any, *parameters: Any) -> torch.Tensor:
    """Narrower floats are drawn as float32."""
    dtype = like.dtype if like.dtype in WIDE else torch.float32
    with _compat.without_dispatch_modes():
        blank = torch.empty_strided(like.shape, [0] * like.dim(), dtype=dtype, device=like.device)
    numbers = [each.item() if isinstance(each, torch.Tensor) else each for each in parameters]
    return _computed(function, blank, Generator(draw_seed(generator)), *numbers)


def _fractions(like: torch.Tensor, generator: Any) -> torch.Tensor:
    if generator is not None and generator.device.type != "cpu":
        generator = torch.Generator().manual_seed(draw_seed(generator))
    dtype = like.dtype if like.dtype in WIDE else torch.float32
    return torch.rand(like.shape, generator=generator, dtype=dtype, device="cpu").to(like.device)


def _into(target: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    return target.copy_(values.detach() if values.requires_grad else values)


# Draws in place.


@_draws("uniform_")
def _uniform(tensor: torch.Tensor, low: Any = 0, to: Any = 1, generator: Any = None, **named: Any) -> Any:
    if not _is_drawable(tensor):
        return NotImplemented
    low, high, values = float(named.get("from", low)), float(to), _fractions(tensor, generator)
    if (low, high) != (0, 1):
        values = _computed(_distributions.stretched, values, low, high)
    if tensor.dtype not in WIDE:
        values = values.to(tensor.dtype)
        values = values.masked_fill(values == torch.tensor(high, dtype=tensor.dtype, device=tensor.device), low)
    return _into(tensor, values)


def _fill(
    function: Callable[..., Any], needs_floats: bool, tensor: torch.Tensor, *parameters: Any, **named: Any
) -> Any:
    if not _is_drawable(tensor, needs_floats):
        return NotImplemented
    generator = named.pop("generator", None)
    return _into(tensor, _seeded(function, tensor, generator, *parameters, *named.values()))


@_draws("normal_")
def _normal_(tensor: torch.Tensor, mean: Any = 0, std: Any = 1, *, generator: Any = None) -> Any:
    return _fill(_distributions.normal, True, tensor, mean, std, generator=generator)


@_draws("log_normal_")
def _log_normal(tensor: torch.Tensor, mean: Any = 1, std: Any = 2, *, generator: Any = None) -> Any:
    return _fill(_distributions.log_normal, True, tensor, mean, std, generator=generator)


@_draws("cauchy_")
def _cauchy(tensor: torch.Tensor, median: Any = 0, sigma: Any = 1, *, generator: Any = None) -> Any:
    return _fill(_distributions.cauchy, True, tensor, median, sigma, generator=generator)


_draws("exponential_")(partial(_fill, _distributions.exponential, True))
_draws("geometric_")(partial(_fill, _distributions.geometric, False))


@_draws("bernoulli_")
def _bernoulli_(tensor: torch.Tensor, p: Any = 0.5, *, generator: Any = None) -> Any:
    if not isinstance(p, torch.Tensor):
        return _fill(_distributions.bernoulli, False, tensor, p, generator=generator)
    if not (_is_drawable(tensor, False) and _is_drawable(p)):
        return NotImplemented
    chances = p.detach().to(tensor.device).expand(tensor.shape)
    if not ((chances >= 0) & (chances <= 1)).all():
        raise ValueError("bernoulli: a probability lies outside 0 to 1, or is NaN. Clamp the probabilities first.")
    return _into(tensor, _fractions(chances, generator) < chances)


# New tensors.


def _new(empty: Callable[..., Any], fill: Rewrite, *arguments: Any, **options: Any) -> Any:
    generator, requires_grad = options.pop("generator", None), options.pop("requires_grad", False)
    result = fill(empty(*arguments, **options), generator=generator)
    return result.requires_grad_() if requires_grad and result is not NotImplemented else result


_draws("rand")(partial(_new, torch.empty, _uniform))
_draws("randn")(partial(_new, torch.empty, _normal_))
_draws("rand_like")(partial(_new, torch.empty_like, _uniform))
_draws("randn_like")(partial(_new, torch.empty_like, _normal_))


def _given_to(out: torch.Tensor | None, result: Any) -> Any:
    return result if out is None or result is NotImplemented else out.resize_(result.shape).copy_(result)


def _with_zero_gradients(result: Any, *operands: Any) -> Any:
    """PyTorch's draws have a history, through which the gradient is 0."""
    for each in operands if result is not NotImplemented and torch.is_grad_enabled() else ():
        if getattr(each, "requires_grad", False):
            result = _NoSlope.apply(result, each)  # type: ignore[no-untyped-call]
    return result


class _NoSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: torch.Tensor, operand: torch.Tensor) -> torch.Tensor:
        ctx.shape = operand.shape
        return result.clone()

    @staticmethod
    def backward(ctx: Any, cotangent: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return cotangent, cotangent.new_zeros(ctx.shape)


@_draws("normal")
def _normal(mean: Any = 0.0, std: Any = 1.0, size: Any = None, *, generator: Any = None, **options: Any) -> Any:
    if size is not None:
        return _new(torch.empty, partial(_normal_, mean=mean, std=std), size, generator=generator, **options)
    tensors = [each for each in (mean, std) if isinstance(each, torch.Tensor)]
    if not all(map(_is_drawable, tensors)):
        return NotImplemented
    if not bool((torch.as_tensor(std) >= 0).all()):
        raise ValueError("normal: std is negative or NaN. Pass one of at least 0.")
    like = tensors[0].new_empty(()).expand(torch.broadcast_shapes(*[each.shape for each in tensors]))  # type: ignore[no-untyped-call]
    with torch.no_grad():
        result = (_seeded(_distributions.normal, like, generator) * std + mean).to(like.dtype)
    return _given_to(options.get("out"), _with_zero_gradients(result, mean, std))


@_draws("bernoulli")
def _bernoulli(input: torch.Tensor, p: Any = None, *, generator: Any = None, out: Any = None) -> Any:
    blank = torch.empty_like(input, memory_format=torch.contiguous_format)
    result = _bernoulli_(blank, input if p is None else p, generator=generator)
    return _given_to(out, _with_zero_gradients(result, input))


def _by_parameters(function: Callable[..., Any], input: torch.Tensor, generator: Any = None) -> Any:
    if not _is_drawable(input) or input.dtype not in WIDE:
        return NotImplemented
    return _computed(function, input.detach(), Generator(draw_seed(generator)))


@_draws("poisson")
def _poisson(input: torch.Tensor, generator: Any = None, out: Any = None) -> Any:
    return _given_to(out, _with_zero_gradients(_by_parameters(_distributions.poisson, input, generator), input))


def _without_gradient(function: Callable[..., Any], input: torch.Tensor, generator: Any = None, out: Any = None) -> Any:
    """The gradient through such a draw is PyTorch's own."""
    return NotImplemented if is_recorded([input]) else _given_to(out, _by_parameters(function, input, generator))


_draws("_standard_gamma")(partial(_without_gradient, _distributions.gamma))
_draws("_sample_dirichlet")(partial(_without_gradient, _distributions.dirichlet))


@_draws("linalg_qr")
def _qr(A: torch.Tensor, mode: str = "reduced", **options: Any) -> Any:
    """For `nn.init.orthogonal_`."""
    if options or mode != "reduced" or A.dim() != 2 or not A.numel() or A.dtype not in WIDE or is_recorded([A]):
        return NotImplemented
    factors = call("qr", Route(qr), A)
    return factors if factors is NotImplemented else torch.return_types.linalg_qr(factors)  # type: ignore[attr-defined]


@_draws("multinomial")
def _multinomial(
    input: torch.Tensor, num_samples: int, replacement: bool = False, *, generator: Any = None, out: Any = None
) -> Any:
    """With replacement, PyTorch's sum on the CPU is one chain, and so its choices are kept."""
    if not _is_drawable(input) or input.dim() not in (1, 2) or not input.numel():
        return NotImplemented
    if not 0 < num_samples <= input.shape[-1] or (replacement and num_samples > 1):
        return NotImplemented
    weights = input.detach() if input.dtype in DTYPES else input.detach().float()
    stream = Generator(draw_seed(generator))
    return _given_to(out, _computed(_distributions.categories, weights, stream, int(num_samples)))


def _alpha_dropout(by_channel: bool, in_place: bool, input: torch.Tensor, p: float, train: bool) -> Any:
    if not (train and 0 < p <= 1 and _is_drawable(input) and input.dtype in WIDE and input.dim() >= 2 * by_channel):
        return NotImplemented
    result = _computed(_distributions.alpha_dropout, input, Generator(draw_seed(None)), as_numbers(p), by_channel)
    return input.copy_(result) if in_place else result


for _name in ("alpha_dropout", "alpha_dropout_", "feature_alpha_dropout", "feature_alpha_dropout_"):
    _draws(_name)(partial(_alpha_dropout, _name.startswith("feature"), _name.endswith("_")))


def _rrelu(
    in_place: bool,
    input: Any,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    generator: Any = None,
) -> Any:
    if not _is_drawable(input) or lower > upper:
        return NotImplemented
    slopes = _uniform(torch.empty_like(input), lower, upper, generator) if training else (lower + upper) / 2
    result = torch.where(input > 0, input, input * slopes)
    return input.copy_(result) if in_place else result


_draws("rrelu")(partial(_rrelu, False))
_draws("rrelu_")(partial(_rrelu, True))
