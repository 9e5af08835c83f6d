"""Single layers and small networks, in each library's eager API. A timed call returns what to check."""

from pathlib import Path
from typing import Any

from engines.measures import Call, resident_mb
from workloads import native
from workloads.layers import PASSES, Layer, operand
from workloads.sweep import Product


class Autograd:
    """What convdrop and PyTorch spell alike."""

    def __init__(self, library: Any, threads: int) -> None:
        self.library, self.functional = library, library.nn.functional
        library.set_num_threads(threads)

    def version(self) -> str:
        return str(self.library.__version__)

    def convolution(self, layer: Layer, which: str, layout: str, dtype: str) -> Call:
        x, w, g = map(self.library.from_numpy, layer.operands(layout, dtype))
        if which != "forward":
            return self.gradient(layer, which, x, w, g)
        function, options = getattr(self.functional, layer.function), layer.options
        return lambda: function(x, w, **options)

    def gradient(self, layer: Layer, which: str, x: Any, w: Any, g: Any) -> Call:
        raise NotImplementedError

    def product(self, product: Product, which: str) -> Call:
        """A gradient is the product that autograd would compute, without the engine's overhead."""
        left, right, g = map(self.library.from_numpy, product.operands())
        if which == "forward":
            return lambda: left @ right
        if which == "input gradient":
            transposed = right.transpose(-1, -2)
            return lambda: g @ transposed
        # A matrix's gradient has its layout. That of a transposed one is computed as its transpose.
        return self.sum_over_rows(*((g, left) if product.right_is == "transposed" else (left, g)))

    def sum_over_rows(self, first: Any, second: Any) -> Call:
        transposed = first.transpose(-1, -2)
        return lambda: transposed @ second

    def penalty_step(self, layer: Layer) -> Call:
        """The weight's gradient of the squared norm of the input's gradient."""
        x, w, g = map(self.library.from_numpy, layer.operands("default", "float32"))
        x, w = x.requires_grad_(), w.requires_grad_()
        function, grad = getattr(self.functional, layer.function), self.library.autograd.grad

        def step() -> Any:
            y = self.functional.relu(function(x, w, **layer.options))
            (slope,) = grad(y, x, g, create_graph=True)
            return grad((slope * slope).sum(), w)[0]

        return step

    def network(self, name: str) -> Call:
        return native.NETWORKS[name](self.library)

    def small_cnn(self) -> Call:
        return native.small_cnn_step(self.library)

    def memory_use(self, name: str, steps: int) -> list[float]:
        """The peak resident MB after a tenth of the steps and after all, less what the imports took."""
        # PyTorch's optimisers import much more on first use.
        self.library.optim.SGD([self.library.zeros(1, requires_grad=True)]).step()
        before, call, peaks = resident_mb(), self.network(name), []
        for step in range(1, steps + 1):
            call()
            if step in (steps // 10, steps):
                peaks.append(resident_mb("VmHWM") - before)
        return peaks

    def dropout(self, shape: list[int], layout: str, p: float) -> Call:
        x = self.library.from_numpy(operand(shape, layout, "float32", 0))
        return lambda: self.functional.dropout(x, p)


class Convdrop(Autograd):
    def __init__(self, threads: int) -> None:
        import convdrop

        super().__init__(convdrop, threads)

    def workspace(self, layer: Layer, which: str) -> int:
        """The bytes that the call's plan allocates beside its operands and result."""
        with self.library._backend.cpu.requests.watching() as seen:
            self.convolution(layer, which, "default", "float32")()
        return int(max(request.plan.scratch_bytes for request in seen))

    def sum_over_rows(self, first: Any, second: Any) -> Call:
        """A weight gradient. The sweep's batches have up to 512 rows, for which `@` has the same sums and kernel."""
        if first.ndim > 2:
            return super().sum_over_rows(first, second)
        x, g, shape = second.unsqueeze(2), first.unsqueeze(2), (first.shape[1], second.shape[1], 1)
        return lambda: self.library.nn.grad.conv1d_weight(x, shape, g)

    def checkout(self) -> Path:
        return Path(self.library.__file__).resolve().parent.parent

    def isa(self) -> str:
        return str(self.library._backend.get_isa())

    def gradient(self, layer: Layer, which: str, x: Any, w: Any, g: Any) -> Call:
        name, options = f"conv{layer.rank}d", layer.options
        by_input, by_weight = (getattr(self.library.nn.grad, f"{name}_{kind}") for kind in ("input", "weight"))
        if which == "weight gradient":
            first, second = (g, x) if layer.transposed else (x, g)
            return lambda: by_weight(first, layer.weight, second, **options)
        if layer.transposed:
            return lambda: getattr(self.functional, name)(g, w, **options)
        return lambda: by_input(layer.input, w, g, **options)


class Torch(Autograd):
    def __init__(self, threads: int) -> None:
        import torch

        super().__init__(torch, threads)

    def model(self, task: str, batch: int, convert: bool) -> Call:
        from workloads import classifiers

        return classifiers.prepare(task, batch, convert)

    def converted_small_cnn(self) -> Call:
        import convdrop.torch

        convdrop.set_num_threads(self.library.get_num_threads())
        return native.small_cnn_step(self.library, convdrop.torch.convert)

    def gradient(self, layer: Layer, which: str, x: Any, w: Any, g: Any) -> Call:
        # The operator that PyTorch's autograd calls, without the engine's overhead.
        index = PASSES.index(which) - 1
        arguments = (*layer.steps, layer.transposed, [0] * layer.rank, layer.groups, [index == 0, index == 1, False])
        return lambda: self.library.ops.aten.convolution_backward(g, x, w, None, *arguments)[index]


class OnnxRuntime:
    def __init__(self, threads: int) -> None:
        import onnxruntime

        self.library, self.options = onnxruntime, onnxruntime.SessionOptions()
        self.options.intra_op_num_threads = threads

    def version(self) -> str:
        return str(self.library.__version__)

    def convolution(self, layer: Layer, which: str, layout: str, dtype: str) -> Call:
        """The weight is a constant of the model, so ONNX Runtime packs it once, outside the timing."""
        from onnx import TensorProto, helper, numpy_helper

        x, w, _ = layer.operands(layout, dtype)
        stride, padding, dilation = layer.steps
        attributes = {"strides": stride, "pads": padding * 2, "dilations": dilation, "group": layer.groups}
        node = helper.make_node("ConvTranspose" if layer.transposed else "Conv", ["x", "w"], ["y"], **attributes)
        ends = [
            [helper.make_tensor_value_info(n, TensorProto.FLOAT, s)]
            for n, s in (("x", layer.input), ("y", layer.output))
        ]
        graph = helper.make_graph([node], layer.name, *ends, [numpy_helper.from_array(w, "w")])
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        session = self.library.InferenceSession(model.SerializeToString(), self.options, ["CPUExecutionProvider"])
        return lambda: session.run(None, {"x": x})[0]
