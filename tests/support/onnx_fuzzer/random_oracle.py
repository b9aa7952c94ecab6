"""onnx.reference, one node at a time, with its faults worked around and its rounding shaken.

Noise the size of a rounding error shows how far a correct result may lie from the reference's.
"""

import ml_dtypes
import numpy as np
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

OPSET = 23
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
NOISE = {"float64": 1e-13, "float32": 2e-6, "float16": 1e-3, "bfloat16": 8e-3}
# These give the same bits however they are computed.
_EXACT = """Abs Cast Ceil Clip Compress Concat DepthToSpace Expand Flatten Floor Gather
    GatherElements GatherND GlobalMaxPool Identity Max MaxPool Min Neg Pad ReduceMax ReduceMin Relu
    Reshape Round ScatterElements ScatterND Sign Slice SpaceToDepth Split Squeeze Tile TopK
    Transpose Trilu Unsqueeze Where ConstantOfShape Range"""
EXACT = frozenset(_EXACT.split())
# On 16-bit values, each of these rounds once, so that only an error in its inputs can move it.
_ROUNDED_ONCE = ("Add", "Sub", "Mul", "Cast")


class _Half(np.ndarray):
    """A 16-bit result. Later nodes read `wide`, which is not rounded."""

    wide = None
    has_narrow_inputs = True


def _widened(array):
    wide = getattr(array, "wide", None)
    return array.astype(np.float32, subok=False) if wide is None else wide


def _declared(wide, dtype, inputs):
    if dtype.itemsize > 2:
        return wide.astype(dtype)
    result = wide.astype(dtype).view(_Half)
    result.wide = wide.astype(np.float32)
    result.has_narrow_inputs = all(np.array_equal(_widened(x), x) for x in inputs if is_half(x))
    return result


def is_float(array):
    return array.dtype.name in NOISE


def is_half(array):
    return is_float(array) and array.itemsize == 2


def magnitude(array):
    """That of the largest finite element."""
    sizes = np.abs(array.astype(np.float64))
    return float(sizes[np.isfinite(sizes)].max(initial=0))


def is_exact(node, result):
    is_narrow = is_half(result) and getattr(result, "has_narrow_inputs", True)
    is_rounded_once = is_narrow and node.op_type in _ROUNDED_ONCE
    return node.op_type in EXACT or is_rounded_once or not is_float(result)


def _attributes(node):
    return {item.name: helper.get_attribute_value(item) for item in node.attribute}


def _pool(node, x):
    """The reference's pools are slow, misplace padding, and take NaN for padding."""
    given, rank = _attributes(node), x.ndim - 2
    pads = [(0, 0), (0, 0), *zip(given["pads"][:rank], given["pads"][rank:])]
    steps = (..., *(slice(None, None, n) for n in given["strides"]), *[slice(None)] * rank)
    taps = tuple(range(-rank, 0))

    def windows(array, fill):
        padded = np.pad(array, pads, constant_values=fill)
        return np.lib.stride_tricks.sliding_window_view(padded, given["kernel_shape"], taps)[steps]

    if node.op_type == "MaxPool":
        return windows(x, -np.inf).max(taps)
    counts = windows(np.ones_like(x[:1, :1]), given["count_include_pad"]).sum(taps)
    return windows(x, 0).sum(taps) / counts


class Oracle:
    """`shake` is 0 for the plain result; 1 and -1 add opposite noise."""

    def __init__(self):
        self._evaluators = {}

    def run(self, node, values, shake):
        """A node's results, given the arrays that it reads by name."""
        if node.op_type in ("If", "Loop", "Scan"):
            control = getattr(self, f"_{node.op_type.lower()}")
            return control(values, shake, *map(values.get, node.input), **_attributes(node))
        inputs = [values[name] for name in node.input if name]
        results = self._plain(node, inputs)
        return [self._shaken(node, x, inputs, shake) if shake else x for x in results]

    def _plain(self, node, inputs):
        # The reference accumulates in 16 bits, or lacks the type.
        half = next((x.dtype for x in inputs if is_half(x)), None)
        wide = [_widened(x) if is_half(x) else x for x in inputs]
        if node.op_type in ("MaxPool", "AveragePool"):
            results = [_pool(node, *wide)]
        else:
            if node.output[0] not in self._evaluators:
                self._evaluators[node.output[0]] = ReferenceEvaluator(node, opsets={"": OPSET})
            feed = dict(zip(filter(None, node.input), wide))
            results = list(map(np.asarray, self._evaluators[node.output[0]].run(None, feed)))
        # It also lets numpy widen some results.
        like = half or next((x.dtype for x in inputs if is_float(x)), None)
        if node.op_type == "Cast":
            return inputs if results[0].dtype == inputs[0].dtype else results
        if like is None:
            return results
        return [_declared(x, like, inputs) if is_float(x) else x for x in results]

    def _shaken(self, node, result, inputs, shake):
        rounds = node.op_type in _ROUNDED_ONCE and (node.op_type != "Cast" or result.itemsize < 8)
        if not is_float(result) or (node.op_type in EXACT and not rounds):
            return result
        scale = max(magnitude(x) for x in (result, *inputs) if is_float(x))
        # Winograd's transforms lose a few more bits than a direct sum.
        scale *= 4 if node.op_type == "Conv" and not is_half(result) else 1
        generator = np.random.default_rng(list(node.output[0].encode()))
        noise = generator.uniform(-0.5, 0.5, result.shape)
        noise = (noise + np.copysign(0.5, noise)) * shake * scale * NOISE[result.dtype.name]
        return np.asarray(result.astype(np.float64) + noise).astype(result.dtype)

    # The reference's own Loop stacks its rows wrongly, and its Scan knows only the default axes.

    def _graph(self, graph, outer, shake, inputs=()):
        values = outer | {x.name: numpy_helper.to_array(x) for x in graph.initializer}
        values |= {info.name: np.asanyarray(x) for info, x in zip(graph.input, inputs)}
        for node in graph.node:
            values.update(zip(node.output, self.run(node, values, shake)))
        return [values[info.name] for info in graph.output]

    def _if(self, values, shake, condition, *, then_branch, else_branch):
        return self._graph(then_branch if condition else else_branch, values, shake)

    def _loop(self, values, shake, trips, going, *states, body):
        rows, count = [], len(states)
        while len(rows) < trips and going:
            going, *results = self._graph(body, values, shake, [len(rows), going, *states])
            states = results[:count]
            rows.append(results[count:])
        if not rows and len(body.output) > 1 + count:
            raise ValueError("an empty stack has no agreed shape")
        return [*states, *map(np.stack, zip(*rows))]

    def _scan(self, values, shake, state, x, *, body, num_scan_inputs, **ways):
        [axis], [backwards] = ways["scan_input_axes"], ways["scan_input_directions"]
        rows = []
        for row in np.moveaxis(x, axis, 0)[:: -1 if backwards else 1]:
            state, result = self._graph(body, values, shake, [state, row])
            rows.append(result)
        rows = rows[:: -1 if ways["scan_output_directions"][0] else 1]
        return [state, np.stack(rows, ways["scan_output_axes"][0])]
