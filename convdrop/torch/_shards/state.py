"""The models' gradients and buffers in one step: set aside, taken after each shard, then updated or put back."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from convdrop.torch._compat import buffers_of, holders_of_memory, version_of
from convdrop.torch._crossing import is_pooled, materialized
from convdrop.torch._digest import described
from convdrop.torch._shards.exchange import Kind, Sums


def _reals(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor of one element or none counts as contiguous with any stride, but `view` needs a stride of 1."""
    dense = materialized(tensor).resolve_conj().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def _is_unshared(tensor: torch.Tensor) -> bool:
    """The caller may have kept a gradient, or made it from NumPy's memory."""
    storage = tensor.untyped_storage()
    is_ours = storage.resizable() or is_pooled(tensor)
    return is_ours and holders_of_memory(tensor) == 1 and storage.nbytes() == tensor.nbytes


def _shaped_like(like: torch.Tensor, flat: torch.Tensor) -> torch.Tensor:
    values = flat.view(_reals(like).shape)
    return torch.view_as_complex(values) if like.is_complex() else values


class _Parameter(NamedTuple):
    name: str
    tensor: torch.Tensor
    gradient: torch.Tensor | None  # before the step
    version: int

    @property
    def kind(self) -> Kind:
        reals = _reals(self.tensor)
        return Kind(reals.numel(), torch.promote_types(reals.dtype, torch.float32), reals.device)

    def take(self) -> torch.Tensor | None:
        gradient, self.tensor.grad = self.tensor.grad, None
        if version_of(self.tensor) != self.version:
            raise RuntimeError(
                f"Shards: {self.name} was written to inside the loop, so later shards would see other weights on some "
                "ranks. Call optimizer.step() after the loop."
            )
        if gradient is not None and gradient.layout is not torch.strided:
            raise NotImplementedError(f"Shards: the gradient of {self.name} is sparse. Pass sparse=False to its layer.")
        return None if gradient is None else _reals(gradient.detach())

    def restore(self) -> None:
        self.tensor.grad = self.gradient

    def update(self, mean: torch.Tensor) -> None:
        mean = _shaped_like(self.tensor, mean)
        if self.gradient is not None:
            self.gradient.add_(mean.to(self.gradient.dtype))
        elif (mean.dtype, mean.stride()) == (self.tensor.dtype, self.tensor.stride()):
            self.tensor.grad = mean
        else:
            self.tensor.grad = torch.empty_like(self.tensor).copy_(mean)


class _Buffer(NamedTuple):
    """Changes are summed in float64, where equal changes to a float32 buffer have exactly that change as their mean."""

    name: str
    tensor: torch.Tensor
    values: torch.Tensor  # before the step
    holders: list[tuple[torch.nn.Module, str]]

    @property
    def kind(self) -> Kind:
        return Kind(_reals(self.values).numel(), torch.float64, self.values.device)

    def _origin(self) -> torch.Tensor:
        """An infinity that a running minimum starts from has no finite distance to anything."""
        return _reals(self.values).double().nan_to_num(0, 0, 0)

    def take(self) -> torch.Tensor | None:
        held = [buffers_of(module).get(key) for module, key in self.holders]
        now = next((each for each in held if each is not self.tensor), self.tensor)
        if now is None or (now.shape, now.dtype) != (self.values.shape, self.values.dtype):
            # A buffer that is not saved is a cache, which the next shard can fill again.
            if any(key in module.state_dict(keep_vars=True) for module, key in self.holders):
                raise _changed_shape(self.name)
            change = None
        elif torch.equal(_bytes(now.detach()), _bytes(self.values)):
            change = None
        else:
            change = _reals(now.detach()).double() - self._origin()
        self.restore()
        return change

    def restore(self) -> None:
        for module, key in self.holders:
            buffers_of(module)[key] = self.tensor
        if (self.tensor.shape, self.tensor.dtype) != (self.values.shape, self.values.dtype):
            self.tensor.data = self.values.clone()
        elif not torch.equal(_bytes(self.tensor.detach()), _bytes(self.values)):
            self.tensor.copy_(self.values)

    def update(self, mean: torch.Tensor) -> None:
        values = mean.add_(self._origin().flatten())
        is_whole = not (self.tensor.is_floating_point() or self.tensor.is_complex())
        self.tensor.copy_(_shaped_like(self.tensor, values.round_() if is_whole else values))


def _changed_shape(name: str) -> RuntimeError:
    return RuntimeError(
        f"Shards: the buffer {name} got another shape or dtype inside the loop, so the shards' updates cannot be "
        "merged. Call the model once before the loop, or register the buffer with persistent=False."
    )


def _check(name: str, tensor: torch.Tensor) -> None:
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise ValueError(
            f"Shards: {name} has no values yet. Call the model once, or load its weights, before the loop."
        )
    if tensor.layout is not torch.strided or tensor.is_quantized or type(tensor.data) is not torch.Tensor:
        raise NotImplementedError(f"Shards: {name} is not a plain dense tensor. Give each rank the whole, plain model.")


class State:
    """A tensor that several modules hold counts once."""

    def __init__(self, models: Sequence[torch.nn.Module]) -> None:
        parameters: dict[int, _Parameter] = {}
        buffers: dict[int, _Buffer] = {}
        self._buffers_before: dict[torch.nn.Module, tuple[str, dict[str, torch.Tensor | None]]] = {}
        for at, model in enumerate(models):
            for path, module in model.named_modules(prefix=f"model {at}" if len(models) > 1 else ""):
                prefix = f"{path}." if path else ""
                self._buffers_before.setdefault(module, (prefix, dict(buffers_of(module))))
                for key, tensor in module.named_parameters(recurse=False):
                    _check(prefix + key, tensor)
                    parameters.setdefault(id(tensor), _Parameter(prefix + key, tensor, tensor.grad, version_of(tensor)))
                for key, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
                    _check(prefix + key, buffer)
                    if id(buffer) not in buffers:
                        buffers[id(buffer)] = _Buffer(prefix + key, buffer, buffer.detach().clone(), [])
                    buffers[id(buffer)].holders.append((module, key))
        self._parameters = list(parameters.values())
        self.entries: list[_Parameter | _Buffer] = [*self._parameters, *buffers.values()]

    def description(self) -> list[tuple[str, str]]:
        """What all ranks must agree on, each with its name."""
        found = [
            (f"the {'parameter' if isinstance(each, _Parameter) else 'buffer'} {each.name}", described(each.tensor))
            for each in self.entries
        ]
        return found + [
            (
                f"the gradient of {each.name} before the loop",
                "None" if each.gradient is None else described(each.gradient),
            )
            for each in self._parameters
        ]

    def clear_gradients(self) -> None:
        for each in self._parameters:
            each.tensor.grad = None

    def take(self, onto: Sums) -> Sums:
        """Adds what a shard has done to `onto`, and undoes it."""
        for module, (prefix, before) in self._buffers_before.items():
            for key, buffer in buffers_of(module).items():
                if buffer is not None and before.get(key) is None and key in module.state_dict(keep_vars=True):
                    raise _changed_shape(prefix + key)
        for place, entry in enumerate(self.entries):
            values = entry.take()
            if values is None:
                continue
            size, dtype, device = entry.kind
            if place in onto:
                onto[place].view(values.shape).add_(values)
            elif values.dtype is dtype and values.is_contiguous() and _is_unshared(values):
                onto[place] = values.view(size)
            else:
                onto[place] = torch.empty(size, dtype=dtype, device=device)
                onto[place].view(values.shape).copy_(values)
        self._drop_new_buffers()
        return onto

    def _drop_new_buffers(self) -> None:
        for module, (_, before) in self._buffers_before.items():
            for key in buffers_of(module):
                buffers_of(module)[key] = before.get(key)

    def restore(self) -> None:
        for entry in self.entries:
            entry.restore()
        self._drop_new_buffers()

    def update(self, means: Sums) -> None:
        self.restore()
        while means:
            place, mean = means.popitem()
            self.entries[place].update(mean)
