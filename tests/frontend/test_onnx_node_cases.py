"""ONNX's own test cases: each one passes, or is refused for a reason that is listed here."""

import collections
import re
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests
from onnx_models import assert_same, compiled, imported

import tensorkiln as kiln
from tensorkiln.frontend import importer  # noqa: F401 (it registers the converters)
from tensorkiln.frontend.registry import CONVERTERS, OLDEST_OPSET

REFUSALS = re.compile(r"has type \w+, which is not|has the \w+ type|uses opset|training mode")
# Its divisor counts what a window overhangs, unlike ONNX Runtime's and PyTorch's.
DISPUTED = {"test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"}
# Every case is folded. Of each operator's, about this many are also compiled.
COMPILED_CASES = 6
STANDARD = {name for domain, name in CONVERTERS if not domain}


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        found = load_model_tests(kind="node")
    by_operator = collections.defaultdict(list)
    for case in found:
        types = {node.op_type for node in case.model.graph.node}
        if types <= STANDARD and case.name not in DISPUTED:
            raise_old_opset(case.model)
            by_operator[types.pop() if len(types) == 1 else "several"].append(case)
    return by_operator


def raise_old_opset(proto):
    """A case uses the opset that last changed its operator; later ones mean the same."""
    for entry in proto.opset_import:
        used = [node.op_type for node in proto.graph.node]
        if entry.version < OLDEST_OPSET and all(
            onnx.defs.get_schema(op_type).since_version <= entry.version for op_type in used
        ):
            entry.version = OLDEST_OPSET


def arrays(values):
    return [onnx.numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else v for v in values]


def run_compiled(proto, feed, symbolic):
    """Pins as few inputs as it can: none, then lists of integers, then all lists."""
    for kinds in ("", "bi", "bif"):
        pinned = {name: x for name, x in feed.items() if x.ndim < 2 and x.dtype.kind in kinds}
        given = {name: x for name, x in feed.items() if name not in pinned}
        shapes = {name: [n if n < 3 else f"n{n}" for n in x.shape] for name, x in given.items()}
        try:
            model = compiled(proto, shapes=shapes if symbolic else None, constants=pinned)
            return list(model.run(given).values())
        except kiln.UnsupportedError as error:
            if "shapes=" in str(error) and symbolic:
                return run_compiled(proto, feed, symbolic=False)
            if "constants=" not in str(error):
                raise
    raise AssertionError("pinning every list was not enough")


@pytest.mark.parametrize("op_type", [*sorted(STANDARD), "several"])
def test_node_cases(cases, op_type):
    accepted = []
    for case in cases[op_type]:
        inputs, outputs = map(arrays, case.data_sets[0])
        feed = {info.name: value for info, value in zip(case.model.graph.input, inputs)}
        try:
            graph = imported(case.model, constants=feed)
        except kiln.UnsupportedError as error:
            assert REFUSALS.search(str(error)), case.name
            continue
        assert_same([value.array for value in graph.outputs.values()], outputs, case.rtol)
        accepted.append((case, {name: np.asarray(x) for name, x in feed.items()}, outputs))
    if not accepted:
        pytest.skip("ONNX has no case for it in a supported opset")
    chosen = accepted[:: max(len(accepted) // COMPILED_CASES, 1)]
    for number, (case, feed, outputs) in enumerate(chosen):
        assert_same(run_compiled(case.model, feed, symbolic=number % 2 == 0), outputs, case.rtol)
