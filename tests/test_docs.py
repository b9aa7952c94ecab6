"""The manual's links lead somewhere, and its kernel examples run."""

import re
from pathlib import Path

import pytest

from tensorkiln import te
from tensorkiln.schedule.trace import PRIMITIVES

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


@pytest.mark.parametrize("page", ["gradients", "instructions", "kernels", "schedules", "tutorial"])
def test_the_examples_run(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.DOTALL)
    assert "assert " in blocks[-1]
    exec("\n".join(blocks), {})


def test_every_primitive_is_documented():
    text = (ROOT / "docs/schedules.md").read_text()
    assert te.Schedule and PRIMITIVES and all(f"`{name}(" in text for name in PRIMITIVES)


def test_every_name_of_the_language_is_documented():
    text = (ROOT / "docs/kernels.md").read_text()
    names = [name.removeprefix("arc") if name != "arctan2" else name for name in te.__all__]
    missing = [name for name in names if not re.search(rf"[`.]{name}\b", text)]
    assert missing == ["Expr", "Schedule", "Tensor"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_source_files_that_are_named_exist(page):
    for path in re.findall(r"(?:`|python )((?:\w+/)+\w+\.py)\b", page.read_text()):
        assert (ROOT / path).exists() or (ROOT / "src/tensorkiln" / path).exists(), path
