"""Puts what a suite printed into the manual.

A region lies between `<!-- tools/bench: SUITE -->` and `<!-- end -->`. `SUITE, first table` takes only that, and
`SUITE, summary` only the lines of means. The rest of a page is left alone.
"""

import re
from pathlib import Path

DOCS = Path(__file__).resolve().parents[2] / "docs"
CHARTS = {"models": DOCS / "models.svg", "layers": DOCS / "layers.svg"}


def part_of(printed: str, part: str | None) -> str:
    if part == "summary":
        return "\n".join(line for line in printed.splitlines() if line.startswith("- "))
    if part == "first table":
        return "\n\n".join(printed.strip().split("\n\n")[:2])
    return printed.strip()


def filled(page: str, suite: str, printed: str) -> str:
    region = re.compile(rf"(<!-- tools/bench: {suite}(?:, ([\w ]+))? -->\n).*?(<!-- end -->)", re.DOTALL)
    # Markdown needs a blank line between a comment and a table.
    return region.sub(lambda found: f"{found[1]}\n{part_of(printed, found[2])}\n\n{found[3]}", page)


def write(suite: str, printed: str) -> None:
    for path in DOCS.glob("*.md"):
        page = path.read_text("utf-8")
        if (new := filled(page, suite, printed)) != page:
            path.write_text(new, "utf-8")
