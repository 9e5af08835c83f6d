"""Networks in convdrop's own API, against the same source in PyTorch."""

from report import heading, row, summarise
from run import Run
from workloads.native import NETWORKS


def networks(run: Run) -> None:
    heading("One step, in ms", ["Workload", "convdrop", "PyTorch", "Against PyTorch"])
    ratios = {}
    for name in NETWORKS:
        ours, peer = run.times(run.ours, run.torch, "network", name, tolerance=2e-3)
        ratios[name] = peer / ours
        row([name, f"{ours * 1e3:.1f}", f"{peer * 1e3:.1f}", f"{peer / ours:.2f}x"])
    summarise({"All": ratios})


def memory(run: Run) -> None:
    columns = ["Workload", "convdrop, 100 steps", "1,000 steps", "PyTorch, 100 steps"]
    heading("Peak resident MB beyond the imports, in a fresh process with malloc's defaults", columns)
    for name in NETWORKS:
        with run.fresh("layers.Convdrop") as ours, run.fresh("layers.Torch") as peer:
            peaks = [*ours.ask("memory_use", name, 1000), peer.ask("memory_use", name, 100)[-1]]
        row([name, *(f"{peak:.1f}" for peak in peaks)])
