"""Single convolutions, through the eager API."""

from dataclasses import replace

from report import check, heading, row, summarise
from run import Run
from workers import LIMIT_TO_AVX2, Worker, race
from workloads.layers import LAYOUTS, PASSES, Layer, load_layers

LAYERS = load_layers("conv_layers")
# The first of each in the list: dense 3x3, 1x1, grouped, depthwise, 1-D and 3-D.
KINDS = ["resnet-3x3-56", "resnet-1x1-expand", "resnext-grouped", "mobilenet-depthwise", "text-conv1d", "unet-conv3d"]


def measure_cell(run: Run, layer: Layer, which: str, layout: str) -> tuple[float, str]:
    """The peer's time over ours, and the cell's text."""
    workload = ("convolution", layer, which, layout, "float32")
    limits = [(run.machine, ("multiply_add", 500_000)), (run.machine, ("copy", layer.elements // 2))]
    (ours, peer, fma, copy), results = race([(run.ours, workload), (run.torch, workload), *limits], run.rounds)
    check(f"{layer.name} {which} {layout}", *results[:2])
    of_peak, of_copy = layer.flops / ours / (float(results[2]) / fma), copy / ours
    share = f"{of_peak:.0%} peak" if of_peak >= of_copy else f"{of_copy:.0%} copy"
    return peer / ours, f"**{peer / ours:.2f}x** {layer.flops / ours / 1e9:.0f}, {share}"


def table_of_layers(run: Run, layers: dict[str, Layer]) -> dict[tuple[str, str, str], float]:
    """Returns the ratios by layer, pass and layout."""
    columns, ratios = [(which, layout) for layout in LAYOUTS for which in PASSES], {}
    title = "Times PyTorch's speed; GFLOP/s; the share of the FMA peak, or of a copy's bandwidth"
    heading(title, ["Layer", *(f"{which.capitalize()}, {layout}" for which, layout in columns)])
    for name in run.layers(layers):
        cells = {(name, *column): measure_cell(run, layers[name], *column) for column in columns}
        ratios |= {key: ratio for key, (ratio, _) in cells.items()}
        row([name, *(text for _, text in cells.values())])
    groups: dict[str, dict[str, float]] = {}
    for (name, which, layout), ratio in ratios.items():
        groups.setdefault(f"{layout.capitalize()} layout", {})[f"{name}, {which}"] = ratio
    summarise(groups)
    return ratios


def table_of_ratios(
    run: Run,
    title: str,
    ours: Worker,
    peer: Worker,
    names: list[str] | None = None,
    dtype: str = "float32",
    passes: tuple[str, ...] = PASSES,
    layout: str = "default",
) -> dict[str, float]:
    heading(title, ["Layer", *passes])
    ratios = {}
    for name in run.layers(names or LAYERS):
        for which in passes:
            our_time, peer_time = run.times(ours, peer, "convolution", LAYERS[name], which, layout, dtype)
            ratios[f"{name}, {which}"] = peer_time / our_time
        row([name, *(f"{ratios[f'{name}, {which}']:.2f}x" for which in passes)])
    summarise({title: ratios})
    return ratios


def layers(run: Run) -> None:
    ratios = table_of_layers(run, LAYERS)
    if path := run.options.charts.get("layers"):
        from charts import draw_layers

        draw_layers(ratios, path)


def unseen(run: Run) -> None:
    table_of_layers(run, load_layers("unseen_layers"))


def onnx(run: Run) -> None:
    peer = run.start("layers.OnnxRuntime")
    table_of_ratios(run, f"Forward, against ONNX Runtime {peer.ask('version')}", run.ours, peer, passes=("forward",))


def avx2(run: Run) -> None:
    if run.ours.ask("isa") != "avx512":
        print("\n- With both libraries limited to AVX2: not measured, since this processor has no AVX-512 to leave out")
        return
    workers = [run.start(name, **LIMIT_TO_AVX2) for name in ("layers.Convdrop", "layers.Torch")]
    table_of_ratios(run, "Against PyTorch, both limited to AVX2", *workers)


def float64(run: Run) -> None:
    ratios = table_of_ratios(run, "Against PyTorch in float64", run.ours, run.torch, dtype="float64")
    of_kinds = {cell: ratio for cell, ratio in ratios.items() if cell.partition(",")[0] in KINDS}
    summarise({"In float64, one layer of each of six kinds": of_kinds})


def malloc(run: Run) -> None:
    plain = run.enter_context(run.fresh("layers.Convdrop"))
    table_of_ratios(run, "With malloc's defaults, against itself with the settings", plain, run.ours)


def scaling(run: Run) -> None:
    title, single = f"ResNet's 3x3 layers, {run.threads} threads against 1", run.start("layers.Convdrop", 1)
    table_of_ratios(run, title, run.ours, single, [name for name in LAYERS if name.startswith("resnet-3x3")])


def penalty(run: Run) -> None:
    heading("A gradient-penalty step", ["Layer", "ms", "Against PyTorch"])
    for name in ("resnet-3x3-56", "mobilenet-depthwise"):
        # An output within rounding of 0 may pass one library's ReLU and not the other's.
        ours, peer = run.times(run.ours, run.torch, "penalty_step", LAYERS[name], tolerance=1e-3)
        row([name, f"{ours * 1e3:.1f}", f"{peer / ours:.2f}x"])


def small(run: Run) -> None:
    heading("conv2d of (1, 4, 16, 16) with (8, 4, 3, 3), in µs", ["convdrop", "PyTorch", "Against PyTorch"])
    layer = Layer("small", [1, 4, 16, 16], [8, 4, 3, 3], 1, 0, 1, 1, False)
    ours, peer = run.times(run.ours, run.torch, "convolution", layer, "forward", "default", "float32")
    row([f"{ours * 1e6:.1f}", f"{peer * 1e6:.1f}", f"{peer / ours:.2f}x"])


def growth(run: Run) -> None:
    title = "Ten times the work: the time as a multiple; the workspace before and after, in MB"
    heading(title, ["Layer", "Grown", *(which.capitalize() for which in PASSES)])
    for name in ("resnet-3x3-56", "resnet-1x1-reduce", "mobilenet-depthwise"):
        layer = LAYERS[name]
        for grown, factors in (("batch", (10, 1, 1, 1)), ("area", (1, 1, 2, 5))):
            pair = layer, replace(layer, input=[n * factor for n, factor in zip(layer.input, factors, strict=True)])
            cells = []
            for which in PASSES:
                entries = [(run.ours, ("convolution", each, which, "default", "float32")) for each in pair]
                (before, after), _ = race(entries, run.rounds)
                sizes = [f"{run.ours.ask('workspace', each, which) / 1e6:.1f}" for each in pair]
                cells.append(f"{after / before:.1f}x; {' to '.join(sizes)}")
            row([name, grown, *cells])
