"""An exported program as an ONNX model, by torch's own translation."""

import importlib.util
import logging
import warnings
from typing import Any

import onnx
import torch

from tensorkiln.errors import UnsupportedError, quoted


def to_onnx(program: torch.export.ExportedProgram) -> onnx.ModelProto:
    if importlib.util.find_spec("onnxscript") is None:
        raise UnsupportedError("this needs onnxscript: install tensorkiln's `torch` extra")
    log = logging.getLogger("torch.onnx")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            _refuse_mutation(program.run_decompositions({}).graph_signature)
            # Its optimiser is slow, and has nothing to add to ours.
            translated: Any = torch.onnx.export(program, dynamo=True, optimize=False, verbose=False)
    except torch.onnx.OnnxExporterError as error:
        raise UnsupportedError(
            f"torch cannot translate the program: {first_cause(error)}"
        ) from error
    finally:
        log.setLevel(level)
    proto: onnx.ModelProto = translated.model_proto
    return proto


def first_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return str(error).strip().partition("\n")[0][:400]


def _refuse_mutation(signature: Any) -> None:
    """The translation would silently drop it."""
    changed = [x.target for x in signature.output_specs if "MUTATION" in x.kind.name]
    if changed:
        raise UnsupportedError(
            f"the program changes {', '.join(map(quoted, changed))} in place; call .eval() on the"
            " model, or return the new values instead"
        )
