"""This checkout against another, on the layers and on whole networks."""

import sys

from report import heading, row
from run import Run
from suites.converted import CLASSIFIERS
from suites.layers import table_of_ratios
from workloads.layers import LAYOUTS
from workloads.native import NETWORKS


def against(run: Run) -> None:
    checkout = run.options.against.resolve()
    native = run.ours, run.start("layers.Convdrop", PYTHONPATH=str(checkout))
    if native[1].ask("checkout") != checkout:
        sys.exit(f"bench: {checkout} holds no convdrop. Pass the root of a checkout that is built in place.")
    for layout in LAYOUTS:
        table_of_ratios(run, f"Times the speed of {checkout}, {layout} layout", *native, layout=layout)
    heading(f"Whole networks against {checkout}", ["Workload", "ms", "Times its speed"])
    bridged = run.torch, run.start("layers.Torch", PYTHONPATH=str(checkout))
    for name, workers, *workload in [
        ("Small CNN training step", native, "small_cnn"),
        *((name, native, "network", name) for name in NETWORKS),
        ("Small CNN training step, converted", bridged, "converted_small_cnn"),
        *((f"{task}, batch {batch}, converted", bridged, "model", task, batch, True) for task, batch in CLASSIFIERS),
    ]:
        ours, other = run.times(*workers, *workload)
        row([name, f"{ours * 1e3:.1f}", f"{other / ours:.2f}x"])
