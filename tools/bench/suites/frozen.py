"""Frozen networks: their speed, their first call and their memory."""

import tempfile
from collections.abc import Mapping

from engines.exports import exported
from report import check, heading, row, summarise
from run import Run
from workers import race

TUNED = ["ResNet-50", "MobileNetV2", "ConvNeXt-T", "HiFi-GAN", "VAE decoder", "3-D U-Net"]
UNTUNED = ["ViT-S", "RegNetY-600MF", "Wav2Vec2"]
OURS = "convdrop"
TITLES = {
    OURS: OURS,
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "inductor": "torch.compile",
    "eager": "eager PyTorch",
}
ENGINES = {
    OURS: "models.Frozen",
    "onnxruntime": "onnx_files.OnnxRuntime",
    "openvino": "onnx_files.OpenVino",
    "inductor": "models.Inductor",
    "eager": "models.Eager",
}
PEERS = [name for name in ENGINES if name != OURS]
FILE_PEERS = ["onnxruntime", "openvino"]
# Deep networks with random weights magnify each library's rounding.
TOLERANCE = 1e-3


def label(name: str) -> str:
    return name + " (untuned)" * (name in UNTUNED)


def by_group(ratios: Mapping[str, float], suffix: str = "") -> dict[str, dict[str, float]]:
    groups = {"The first six": TUNED, "Untuned": UNTUNED}
    return {title + suffix: {name: ratios[name] for name in names if name in ratios} for title, names in groups.items()}


def export(run: Run, wanted: list[tuple[str, int | None, bool]]) -> None:
    """Writes the ONNX files that are missing. Each is a network, a batch, and whether Dynamo exports it."""
    if missing := [each for each in wanted if not exported(*each).with_suffix(".npy").exists()]:
        with run.fresh(ENGINES["eager"]) as worker:
            for each in missing:
                worker.ask("export", *each)


def models(run: Run) -> None:
    names, peers = run.networks(TUNED + UNTUNED), run.options.peers
    file_peers = [peer for peer in peers if peer in FILE_PEERS]
    export(run, [(name, None, False) for name in names if file_peers])
    against = {"the faster engine": file_peers} if file_peers else {}
    against |= {TITLES[peer]: [peer] for peer in peers if peer not in FILE_PEERS}
    workers = {each: run.start(ENGINES[each]) for each in (OURS, *peers)}
    times: dict[str, dict[str, float]] = {}

    def ratios(rivals: list[str]) -> dict[str, float]:
        return {name: min(found[peer] for peer in rivals) / found[OURS] for name, found in times.items()}

    columns = [*(TITLES[each] for each in workers), *(f"Against {each}" for each in against)]
    heading("Inference, in ms", ["Network", *columns])
    for name in names:
        found, results = race([(worker, ("model", name)) for worker in workers.values()], run.rounds)
        for peer, result in zip(peers, results[1:], strict=True):
            check(f"{name} on {peer}", results[0], result, TOLERANCE)
        times[name] = dict(zip(workers, found, strict=True))
        speeds = [f"{ratios(rivals)[name]:.2f}x" for rivals in against.values()]
        row([label(name), *(f"{each * 1e3:.1f}" for each in found), *speeds])
    groups = [by_group(ratios(rivals), f", against {title}") for title, rivals in against.items()]
    summarise({title: found for group in groups for title, found in group.items()})
    print("- Versions:", "; ".join(f"{TITLES[each]} {worker.ask('version')}" for each, worker in workers.items()))
    if path := run.options.charts.get("models"):
        from charts import draw_networks

        draw_networks({TITLES[peer]: {label(name): ratios([peer])[name] for name in names} for peer in peers}, path)


def first_call(run: Run) -> None:
    heading("ResNet-50's first call, in a fresh process", ["Call", "Seconds", "Against"])
    with run.fresh(ENGINES[OURS]) as ours:
        first, result, at_new_shapes = ours.ask("first_calls", "ResNet-50")
    share = ""
    if "inductor" in run.options.peers:
        empty = run.enter_context(tempfile.TemporaryDirectory())
        with run.fresh(ENGINES["inductor"], TORCHINDUCTOR_CACHE_DIR=empty) as peer:
            compiling, expected = peer.ask("first_call", "ResNet-50")
        check("ResNet-50 on inductor", result, expected, TOLERANCE)
        row(["torch.compile, with an empty cache", f"{compiling:.2f}", ""])
        share = f"{first / compiling:.3f} of torch.compile's"
    row(["convdrop, with freeze itself", f"{first:.2f}", share])
    for shape, (again, steady) in at_new_shapes.items():
        row([f"convdrop, then at {'x'.join(map(str, shape))}", f"{again:.2f}", f"{again / steady:.1f} steady calls"])


def model_memory(run: Run) -> None:
    columns = ["Engine", "Batch", "Peak, from loading on", "Peak of 10 later calls", "Peak of 1,000 calls"]
    heading("ResNet-50: resident MB beyond the imports and one copy of the weights, with malloc's defaults", columns)
    peers = [peer for peer in run.options.peers if peer == "onnxruntime"]
    export(run, [("ResNet-50", batch, False) for batch in (None, 10) if peers])
    with run.fresh(ENGINES["eager"]) as worker:
        weights = worker.ask("weights_mb", "ResNet-50")
    for batch, calls in ((None, [10, 1000]), (10, [10])):
        for name in (OURS, *peers):
            with run.fresh(ENGINES[name]) as worker:
                peaks = [f"{peak - weights:.0f}" for peak in worker.ask("memory_use", "ResNet-50", batch, calls)]
            row([TITLES[name], str(batch or 1), *peaks, *[""] * (3 - len(peaks))])
    with run.fresh(ENGINES[OURS]) as worker:
        peaks = [f"{peak - weights:.0f}" for peak in worker.ask("memory_over_shapes", "ResNet-50", 200)]
    print(f"\n- convdrop's peak over each 50 of 200 shapes: {', '.join(peaks)}")
