"""The structure of the package: imports point one way, and running a model loads no compiler."""

import ast
import contextlib
import graphlib
import importlib.util
import subprocess
import sys
from collections import Counter
from pathlib import Path

import onnx
import pytest

import tensorkiln
from tests.support.networks import parse, weights
from tests.support.syntax import imported_names, parsed

ROOT = Path(tensorkiln.__file__).parent

# Lowest first: each may import only from those before it.
ORDER = [
    "errors",
    "runtime",
    "ir",
    "target",
    "options",
    "te",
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
# The manual shows `te.Schedule` and `kiln.ir.save_json`, so their facades import upwards on demand.
# So does the package that stands in for ONNX Runtime's.
UPWARD = {
    ("te/__init__.py", "schedule"),
    ("ir/__init__.py", "ir.serial"),
    ("interop/onnxruntime/site/onnxruntime/backend.py", "backend"),
}


@pytest.fixture(scope="module")
def trees():
    return parsed(ROOT)


@pytest.fixture(scope="module")
def imports(trees):
    """The files that each file imports: at the top, in a function or for type checking."""

    def file_of(name):
        path = Path(*name.split(".")[1:])
        candidates = (path / "__init__.py", Path(f"{path}.py"))
        return next((x for x in candidates if x in trees), None) or file_of(name.rpartition(".")[0])

    return {
        path: {
            file_of(name)
            for node in ast.walk(tree)
            for name in imported_names(node)
            if name.split(".")[0] == "tensorkiln"
        }
        for path, tree in trees.items()
    }


def part_of(path):
    """The longest entry of the order that a file's dotted name starts with."""
    names = path.with_suffix("").parts
    return next((x for x in (".".join(names[:2]), names[0]) if x in ORDER), None)


def modules_loaded_by(code):
    script = f"import sys\ntry:\n    {code}\nfinally:\n    print(*sys.modules, file=sys.stderr)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return set(done.stderr.split())


def parts_among(modules):
    return {name.split(".")[1] for name in modules if name.startswith("tensorkiln.")}


def test_every_part_has_a_place_in_the_order(trees):
    assert set(map(part_of, trees)) == set(ORDER)


@pytest.mark.parametrize("part", ORDER)
def test_imports_point_down(imports, part):
    upward = {
        (path.as_posix(), other)
        for path in imports
        if part_of(path) == part
        for other in map(part_of, imports[path])
        if ORDER.index(other) > ORDER.index(part)
    }
    assert not upward - UPWARD


def test_no_files_import_each_other_in_a_cycle(imports):
    graphlib.TopologicalSorter(imports).prepare()


def test_the_top_has_few_packages_and_modules(trees):
    assert len({path.parts[0] for path in trees} - {"__init__.py", "__main__.py"}) <= 20


def test_each_class_name_is_defined_once(trees):
    """So that grep finds it. `te` wraps two nodes of `ir` under their own names."""
    nodes = (node for tree in trees.values() for node in ast.walk(tree))
    counts = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert {name: count for name, count in counts.items() if count > 1} == {"Expr": 2, "Tensor": 2}


def test_type_checkers_see_the_public_names_that_programs_do(trees):
    [typed] = [node for node in trees[Path("__init__.py")].body if isinstance(node, ast.If)]
    declared = {x.name: node.module for node in typed.body for x in node.names}
    assert sorted(declared) == sorted(tensorkiln.__all__)
    for name, module in declared.items():
        with contextlib.suppress(tensorkiln.UnsupportedError):  # an extra is not installed
            assert getattr(tensorkiln, name) is getattr(importlib.import_module(module), name)


def test_importing_the_package_loads_nothing_else():
    modules = modules_loaded_by("import tensorkiln")
    assert not parts_among(modules)
    assert not modules & {"onnx", "llvmlite", "numpy", "torch"}


def test_the_runtime_loads_neither_onnx_nor_the_compiler():
    paths = [path.relative_to(ROOT.parent) for path in ROOT.glob("runtime/**/[!_]*.py")]
    extras = {"opencl": "pyopencl", "cuda": "cuda"}
    absent = tuple(stem for stem, extra in extras.items() if not importlib.util.find_spec(extra))
    names = [".".join(x.with_suffix("").parts) for x in paths if not x.stem.startswith(absent)]
    modules = modules_loaded_by(f"import {', '.join(names)}")
    assert parts_among(modules) == {"errors", "runtime"}
    assert "onnx" not in modules


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_compiling_loads_only_what_the_model_needs(tmp_path, precision):
    text = "(float[n, 64] x) => (float[n, 64] y) { z = MatMul(x, w) y = Softmax(z) }"
    onnx.save(parse(text, **weights(w=(64, 64))), tmp_path / "m.onnx")
    call = f"compile({str(tmp_path / 'm.onnx')!r}, precision={precision!r})"
    modules = modules_loaded_by(f"import tensorkiln; tensorkiln.{call}")
    assert not modules & {"onnx", "islpy", "typer", "rich", "huggingface_hub"}
    assert not [x for x in modules if ".gpu." in x or ".graph.partition." in x]
    assert precision == "bfloat16" or "ml_dtypes" not in modules


def test_onnx_is_whole_when_it_is_imported_after_a_compilation(tmp_path):
    text = "(bfloat16[n] x) => (bfloat16[n] y) { y = Add(x, x) }"
    onnx.save(parse(text), path := str(tmp_path / "m.onnx"))
    modules_loaded_by(
        f"import tensorkiln as k, warnings; warnings.simplefilter('error'); k.compile({path!r});"
        f" import onnx; m = onnx.load({path!r}); onnx.checker.check_model(m); k.compile(m);"
        " onnx.onnx_cpp2py_export.checker.ValidationError, onnx.onnx_ml_pb2.ModelProto;"
        " assert type(m) is sys.modules['tensorkiln.frontend.onnx.package'].protos.ModelProto"
    )


@pytest.mark.parametrize("arguments", [["--version"], ["--help"], ["run", "--help"]])
def test_help_loads_nothing_heavy(arguments):
    modules = modules_loaded_by(f"from tensorkiln.tools.cli import main; main({arguments})")
    assert parts_among(modules) == {"errors", "tools", "runtime"}
    assert not modules & {"onnx", "llvmlite", "numpy", "huggingface_hub"}
