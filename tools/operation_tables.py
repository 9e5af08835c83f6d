"""Writes the tables of operations in docs/ from the code.

usage: python tools/operation_tables.py

A table lies between `<!-- tools/operation_tables.py: NAME -->` and `<!-- end -->`. The rest of a page is left alone.
"""

import inspect
import re
import runpy
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

import convdrop as cd
from convdrop.onnx._operators import RULES
from convdrop.onnx._survey import STRUCTURAL
from convdrop.torch._calls.route import Route
from convdrop.torch._rewrites.registry import REWRITES
from convdrop.torch._table.routes import KINDS

DOCS = Path(__file__).resolve().parents[1] / "docs"
REGION = re.compile(r"(<!-- tools/operation_tables\.py: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)

# A function's kind is the file that defines it. These files are not spelled as their kind is.
TITLES = {
    "conv": "Convolution",
    "loss": "Losses",
    "normalization": "Normalisation",
    "logic": "Comparison",
    "shapes": "Shape",
    "unary": "Elementwise, of one operand",
    "arithmetic": "Elementwise, of several",
}
OPERATORS = {
    **{"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**", "matmul": "@"},
    **{"neg": "-x", "abs": "abs(x)", "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="},
}


def listed(names: Iterable[str]) -> str:
    """`Nd` stands for all three ranks."""
    names = list(names)

    def folded(name: str) -> str:
        general = re.sub(r"[123]d", "Nd", name)
        return general if all(general.replace("Nd", f"{rank}d") in names for rank in "123") else name

    return ", ".join(f"`{name}`" for name in dict.fromkeys(map(folded, names)))


def table(headings: list[str], rows: Iterable[Iterable[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (headings, ["---"] * len(headings), *rows))


def grouped(names: Iterable[str], key: Callable[[str], Any]) -> dict[Any, list[str]]:
    groups = defaultdict(list)
    for name in names:
        groups[key(name)].append(name)
    return groups


def kind_of(function: Callable[..., Any]) -> str:
    file = function.__module__.rpartition(".")[2]
    return TITLES.get(file, file.capitalize())


def arguments_of(function: Callable[..., Any]) -> str:
    plain = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    return f"`{str(inspect.Signature(plain))[1:-1]}`".replace("'", '"')


def by_arguments(module: ModuleType, names: Iterable[str]) -> list[tuple[str, str]]:
    groups = grouped(names, lambda name: arguments_of(getattr(module, name)))
    return [(listed(group), arguments) for arguments, group in groups.items()]


def functional() -> str:
    module = cd.nn.functional
    kinds = grouped(sorted(module.__all__), lambda name: kind_of(getattr(module, name)))
    rows = [(kind, *row) for kind in sorted(kinds) for row in by_arguments(module, kinds[kind])]
    return table(["Kind", "Functions", "Arguments"], rows)


def grad() -> str:
    return table(["Function", "Arguments"], by_arguments(cd.nn.grad, sorted(cd.nn.grad.__all__)))


def methods() -> str:
    files = {name: getattr(getattr(cd, name), "__module__", "") for name in sorted(cd.__all__)}
    names = [name for name, file in files.items() if file.startswith("convdrop._functions.") and name != "is_tensor"]
    kinds, rows = grouped(names, lambda name: kind_of(getattr(cd, name))), []
    for kind, group in sorted(kinds.items()):
        functions = [getattr(cd, name) for name in group]
        spelled = listed(name for name in group if hasattr(cd.Tensor, name))
        if alone := listed(name for name in group if not hasattr(cd.Tensor, name)):
            spelled += f"; as functions only, {alone}"
        signs = [
            sign for name, sign in OPERATORS.items() if name in group or getattr(cd.Tensor, f"__{name}__") in functions
        ]
        rows.append(
            (kind, spelled, listed(signs), listed(f"{name}_" for name in group if hasattr(cd.Tensor, f"{name}_")))
        )
    return table(["Kind", "Names", "Also as operators", "Methods in place"], rows)


def condition_of(route: Route) -> str:
    """A `prepare` that may decline is named `if_...`, and opens its docstring with the condition."""
    if route.prepare is None or not route.prepare.__name__.startswith("if_"):
        return "Always"
    return inspect.getdoc(route.prepare).splitlines()[0].removesuffix(".")


def routes() -> str:
    rows = [
        (kind, listed(names), condition)
        for kind, by_name in KINDS.items()
        for condition, names in grouped(by_name, lambda name, by_name=by_name: condition_of(by_name[name])).items()
    ]
    return table(["Kind", "Functions", "Routed"], rows)


def rewrites() -> str:
    names = {"_foreach_*" if name.startswith("_foreach_") else name for name in REWRITES}
    return f"{listed(sorted(names, key=lambda name: (name.lstrip('_'), name)))}.\n"


def left() -> str:
    """From the list that the test of PyTorch's samples holds to the truth."""
    reasons = runpy.run_path(str(DOCS.parent / "tests/support/left_to_pytorch.py"))["LEFT"]
    return table(
        ["Left to PyTorch", "Operators"], [(why, listed(names)) for why, names in grouped(reasons, reasons.get).items()]
    )


def onnx() -> str:
    kinds = grouped(sorted(RULES), lambda name: kind_of(RULES[name].function)) | {"Structure": list(STRUCTURAL)}
    rows = [
        (kind, listed(names), listed(name for name in names if name in RULES and RULES[name].only_floats))
        for kind, names in sorted(kinds.items())
    ]
    return table(["Kind", "Operators", "Of those, without integers"], rows)


TABLES = {each.__name__: each for each in (functional, grad, methods, routes, rewrites, left, onnx)}


def refreshed(page: str) -> str:
    # Markdown needs a blank line between a comment and a table.
    return REGION.sub(lambda found: f"{found[1]}\n{TABLES[found[2]]()}\n{found[3]}", page)


if __name__ == "__main__":
    for path in (DOCS / "api.md", DOCS / "pytorch.md", DOCS / "whole-programs.md", DOCS / "onnx.md"):
        path.write_text(refreshed(path.read_text()))
