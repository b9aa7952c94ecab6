"""The manual's links lead somewhere, and its kernel examples run."""

import re
from pathlib import Path

import pytest

from tensorkiln import te

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / (path or page.name)
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_the_kernel_examples_run(capsys):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/kernels.md").read_text(), re.DOTALL)
    exec("\n".join(blocks), {})
    assert ".vectorize(" in capsys.readouterr().out


def test_every_name_of_the_language_is_documented():
    text = (ROOT / "docs/kernels.md").read_text()
    names = [name.removeprefix("arc") if name != "arctan2" else name for name in te.__all__]
    missing = [name for name in names if not re.search(rf"[`.]{name}\b", text)]
    assert missing == ["Expr", "Tensor"]
