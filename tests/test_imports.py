"""Imports point one way, and running a model does not load the compiler."""

import ast
import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

import tensorkiln

ROOT = Path(tensorkiln.__file__).parent

# Lowest first: each may import only from those before it.
ORDER = [
    "errors",
    "runtime",
    "ir",
    "target",
    "options",
    "te",
    "te.autodiff",
    "graph",
    "frontend",
    "passes",
    "schedule",
    "ir.serial",
    "lowering",
    "codegen",
    "pipeline",
    "cache",
    "specialize",
    "api",
    "interop",
    "backend",
    "tools",
    "__init__",
    "__main__",
]
# `te.Schedule`, `te.grad` and the names of `kiln.ir` are imported only when somebody asks for them.
LATE_EXPORTS = {
    ("te/__init__.py", "te.autodiff"),
    ("te/__init__.py", "schedule"),
    ("ir/__init__.py", "ir.serial"),
    ("tools/cli/commands.py", "__init__"),  # for the version
}


def part_named(module):
    """The longest entry of the order that a dotted name, below the package, starts with."""
    names = module.split(".")
    return next((x for x in (".".join(names[:2]), names[0]) if x in ORDER), None)


def part_of(path):
    return part_named(".".join(path.relative_to(ROOT).with_suffix("").parts))


def imported_parts(path):
    """Every part that a file imports, at the top, in a function or for type checking."""
    package = ".".join(path.relative_to(ROOT.parent).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{module}.{alias.name}" for alias in node.names]
        for name in names:
            top, _, rest = name.partition(".")
            if top == "tensorkiln":
                yield part_named(rest) or "__init__"


def modules_loaded_by(code):
    script = f"import sys\ntry:\n    {code}\nfinally:\n    print(*sys.modules, file=sys.stderr)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return set(done.stderr.split())


def parts_among(modules):
    return {name.split(".")[1] for name in modules if name.startswith("tensorkiln.")}


def test_every_part_has_a_place_in_the_order():
    assert {part_of(path) for path in ROOT.rglob("*.py")} == set(ORDER)


@pytest.mark.parametrize("part", ORDER)
def test_imports_point_down(part):
    upward = {
        (path.relative_to(ROOT).as_posix(), other)
        for path in ROOT.rglob("*.py")
        if part_of(path) == part
        for other in imported_parts(path)
        if ORDER.index(other) > ORDER.index(part)
    }
    assert not upward - LATE_EXPORTS


def test_importing_the_package_loads_only_its_errors():
    modules = modules_loaded_by("import tensorkiln")
    assert parts_among(modules) == {"errors"}
    assert not modules & {"onnx", "llvmlite", "numpy", "torch"}


def test_the_runtime_loads_neither_onnx_nor_the_compiler():
    paths = [path.relative_to(ROOT.parent) for path in ROOT.glob("runtime/**/[!_]*.py")]
    names = [".".join(path.with_suffix("").parts) for path in paths]
    modules = modules_loaded_by(f"import {', '.join(names)}")
    assert parts_among(modules) == {"errors", "runtime"}
    assert "onnx" not in modules


@pytest.mark.parametrize("arguments", [["--version"], ["--help"], ["run", "--help"]])
def test_help_loads_nothing_heavy(arguments):
    modules = modules_loaded_by(f"from tensorkiln.tools.cli import main; main({arguments})")
    assert parts_among(modules) == {"errors", "tools"}
    assert not modules & {"onnx", "llvmlite", "numpy", "huggingface_hub"}
