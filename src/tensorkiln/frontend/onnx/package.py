"""The two modules of the onnx package that importing a model needs: its messages and its schemas.

`import onnx` takes longer than compiling a small model, since it loads ml_dtypes. So the two are
loaded without their package, which adopts them if the program imports it later.
"""

import importlib
import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import TYPE_CHECKING

__all__ = ["defs", "protos"]


class _Handover(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Gives the import system a module that is loaded already. An extension loads only once."""

    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name == self._module.__name__ else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return self._module

    def exec_module(self, module: ModuleType) -> None:
        pass


def _without_package(name: str) -> ModuleType:
    package = None if "onnx" in sys.modules else importlib.util.find_spec("onnx")
    spec = package and PathFinder.find_spec(name, package.submodule_search_locations)
    if spec is None or spec.loader is None:
        return importlib.import_module(name)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    # Only a module that the import system loads itself becomes an attribute of its package.
    sys.modules.pop(name, None)
    sys.meta_path.insert(0, _Handover(module))
    return module


if TYPE_CHECKING:
    from onnx import onnx_ml_pb2 as protos
    from onnx.onnx_cpp2py_export import defs
else:
    protos = _without_package("onnx.onnx_ml_pb2")
    defs = _without_package("onnx.onnx_cpp2py_export").defs


def newest_opset() -> int:
    """Of the standard domain, in the installed package."""
    return int(defs.schema_version_map()[""][1])
