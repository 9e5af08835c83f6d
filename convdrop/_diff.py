"""Finds the first operation at which two recorded runs part."""

from itertools import zip_longest
from typing import NamedTuple

from convdrop._records import Reader, Record


class Verdict(NamedTuple):
    is_same: bool
    text: str


def compare(first_path: str, second_path: str) -> Verdict:
    """It holds one record of each file at a time. Modules and lines are not compared: paths differ between machines."""
    with open(first_path, "rb") as first_file, open(second_path, "rb") as second_file:
        first, second = Reader(first_file, first_path), Reader(second_file, second_path)
        for ours, theirs in zip_longest(first.lines(), second.lines()):
            if ours == theirs:
                continue
            if ours is None or theirs is None:
                shorter, longer = (first, second) if ours is None else (second, first)
                ending = "ends" if shorter.is_whole else "was cut off"
                return Verdict(
                    False,
                    f"The runs agree for {shorter.count:,} operations. There {shorter.name} {ending}, and "
                    f"{longer.name} goes on with\n{_place(longer.record(ours or theirs))}",
                )
            a, b = first.record(ours), second.record(theirs)
            if (a.operation, a.operands, a.results) != (b.operation, b.operands, b.results):
                return Verdict(False, "\n".join(_difference(first, second, a, b)))
    cut = "".join([f" {each.name} was cut off after them." for each in (first, second) if not each.is_whole])
    return Verdict(True, f"The runs agree in all {first.count:,} operations.{cut}")


def _place(record: Record) -> str:
    return f"  {record.operation}{record.module and f' in {record.module}'}\n  at {record.line}"


def _difference(first: Reader, second: Reader, a: Record, b: Record) -> list[str]:
    lines = [f"The runs part at operation {first.count:,}:", _place(a)]
    if a.operation != b.operation:
        lines += [f"{second.name} runs another operation there:", _place(b), "The programs took different paths."]
        pairs = {}
    elif a.operands != b.operands:
        lines += ["Its inputs already differed. They come from the data, or from code that the record does not see."]
        pairs = {name: (a.operands.get(name), b.operands.get(name)) for name in {**a.operands, **b.operands}}
    else:
        lines += ["Its inputs were the same, and its results differ: the operation itself is the cause."]
        pairs = {f"result {at}": pair for at, pair in enumerate(zip_longest(a.results, b.results))}
    for name, (ours, theirs) in pairs.items():
        if ours != theirs:
            lines += [f"  {name}:", f"    {ours}  in {first.name}", f"    {theirs}  in {second.name}"]
    for name in {**first.about, **second.about}:
        if first.about.get(name) != second.about.get(name):
            lines += [f"The runs also differ in {name}: {first.about.get(name)} and {second.about.get(name)}."]
    return lines
