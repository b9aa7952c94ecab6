"""examples/extension builds away from the checkout, and its tests and its manual page are right."""

import os
import re
import shutil

import pytest

from tests.support import REPOSITORY
from tests.support.native import build, python


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """Options for a process that finds the package. The build is offline."""
    folder = tmp_path_factory.mktemp("example")
    leftovers = shutil.ignore_patterns("build", "*.egg-info", "*.so", "__pycache__")
    source = shutil.copytree(REPOSITORY / "examples/extension", folder / "source", ignore=leftovers)
    options = ["--no-build-isolation", "--no-index", "--no-deps", "--disable-pip-version-check"]
    done = python("-m", "pip", "install", *options, "--target", folder / "site", source)
    assert done.returncode == 0, done.stdout + done.stderr
    return {"cwd": source, "env": os.environ | {"PYTHONPATH": str(folder / "site")}}


def test_its_own_tests_pass(installed):
    done = python("-m", "pytest", "-q", **installed)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_manual(installed):
    page = (REPOSITORY / "docs/extensions.md").read_text()
    script = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    first, *excerpts = re.findall(r"```c\n(.*?)```", page, re.DOTALL)
    sources = "".join(path.read_text() for path in installed["cwd"].glob("csrc/*.c"))
    assert excerpts and all(part in sources for text in excerpts for part in text.split("\n\n"))
    (installed["cwd"] / "demo.c").write_text(first)
    build(installed["cwd"] / "demo.c", installed["cwd"] / "libdemo.so")
    done = python("-c", script, **installed)
    assert "assert " in script and done.returncode == 0, done.stderr
