"""The manual's code runs, and its list of names is the public surface."""

import re
import runpy
from pathlib import Path

import pytest

import surface
from cases import python
from examples import imported

ROOT = Path(__file__).parents[2]
README, MANUAL = ROOT / "README.md", sorted(ROOT.glob("docs/*.md"))
PAGES = [README, *MANUAL]


def examples_of(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


EXAMPLES = {f"{page.name} {index}": code for page in MANUAL for index, code in enumerate(examples_of(page))}


def test_the_readmes_examples_run_as_one_program(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert len(examples_of(README)) == 4
    result = python("-c", "\n".join(examples_of(README)))
    assert result.returncode == 0, result.stderr


# PyTorch's ONNX exporter warns of its own code.
@pytest.mark.filterwarnings("ignore:.*LeafSpec:FutureWarning")
@pytest.mark.parametrize("name", EXAMPLES)
def test_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(EXAMPLES[name], {})


def test_the_public_names_and_signatures_are_the_pinned_ones():
    """A line may be added, or gain optional arguments at its end. Any other change breaks programs."""
    assert [surface.line(*pair) for pair in surface.everything()] == (
        ROOT / "tests/public_api.txt"
    ).read_text().splitlines()


def test_every_public_name_is_in_the_manual():
    spans = [span for page in PAGES for span in re.findall(r"`([^`\n]+)`", page.read_text())]
    listed = {word.replace("Nd", f"{rank}d") for word in re.findall(r"\w+", " ".join(spans)) for rank in "123"}
    assert [name for name, _ in surface.everything() if name.rpartition(".")[2] not in listed] == []


@pytest.mark.parametrize("name", ["api.md", "pytorch.md", "whole-programs.md", "onnx.md"])
def test_the_tables_of_operations_are_those_of_the_code(name):
    refreshed = runpy.run_path(str(ROOT / "tools/operation_tables.py"))["refreshed"]
    text = (ROOT / "docs" / name).read_text()
    assert refreshed(text) == text, "run python tools/operation_tables.py"
    spoiled = text.replace("| --- |", "| -- |")
    assert refreshed(spoiled) != spoiled, "the page has lost its marked regions"


def test_the_readmes_ratios_are_those_of_the_manual():
    measured = "".join(page.read_text() for page in MANUAL if "<!-- tools/bench:" in page.read_text())
    ratios = re.findall(r"[\d.]+x\b", README.read_text().partition("## Speed")[2].partition("## Limits")[0])
    assert ratios
    assert set(ratios) <= set(re.findall(r"[\d.]+x\b", measured))


def test_the_benchmark_writes_only_its_own_regions():
    filled = imported("bench/manual.py").filled
    page = "".join(f"<!-- tools/bench: {name} -->\nold\n<!-- end -->\n" for name in ("onnx, summary", "onnx_files"))
    new = filled(page, "onnx", "\n**Title**\n\n| a |\n\n- mean\n")
    assert new == page.replace("old\n", "\n- mean\n\n", 1)


def test_every_public_name_has_a_docstring():
    described = [
        (name, value) for name, value in surface.everything() if callable(value) or isinstance(value, property)
    ]
    assert [name for name, value in described if not (value.__doc__ or name.endswith(".forward"))] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / (target or page.name)
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
