"""The manual's code runs, and its list of names is the public surface."""

import re
from pathlib import Path

import pytest

import convdrop as cd

ROOT = Path(__file__).parent.parent
EXAMPLES = {
    f"{page.name} {index}": code
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_example_runs(name):
    exec(EXAMPLES[name], {})


@pytest.mark.parametrize("owner", [cd, cd.nn.functional, cd.nn.grad, cd.autograd, cd.Tensor, cd.Generator])
def test_every_public_name_is_documented(owner):
    listed = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", (ROOT / "docs/api.md").read_text()))))
    names = getattr(owner, "__all__", [name for name in dir(owner) if not name.startswith("_")])
    assert set(names) <= listed
    assert [name for name in names if callable(getattr(owner, name)) and not getattr(owner, name).__doc__] == []
