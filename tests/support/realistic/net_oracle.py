"""What a network must give, and how far from that a right answer may lie.

It is run in float64, and again in float32 with noise where a compiler rounds differently. The gap
between the two sets the tolerance. Values of type float16 are rounded only by a Cast, and on
their way into a key/value cache.
"""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from tests.support.realistic.net_operators import OPERATORS, is_float

# Relative to a tensor's largest element. Winograd's transforms lose more bits than a direct sum.
_NOISE = {"Conv": 1e-6, "MatMul": 2e-7, "Gemm": 2e-7, "MatMulNBits": 2e-7}
# What each precision adds to that.
_PRECISION_NOISE = {"bfloat16x3": 2e-6, "bfloat16": 1e-3, "int8": 4e-3}
# These have only the precision's noise. It goes on their weights, for a recurrence to carry.
_WITH_SHAKEN_WEIGHTS = ("ConvTranspose", "GRU", "LSTM", "RNN")
_SLACK, _FLOOR, _MOST_SHAKES = 6, 1e-5, 5
_HALF_STEP = 2**-10
_QUANTIZERS, _MOVED = ("QuantizeLinear", "DynamicQuantizeLinear"), 0.02


def widened(array, dtype):
    array = np.asarray(array)
    return array.astype(dtype, copy=False) if is_float(array) else array


def run_node(node, inputs, dtype):
    attributes = {x.name: helper.get_attribute_value(x) for x in node.attribute}
    attributes |= {name: x.decode() for name, x in attributes.items() if isinstance(x, bytes)}
    with np.errstate(all="ignore"):
        results = OPERATORS[node.op_type](*inputs, **attributes)
    return [widened(x, dtype) for x in (results if isinstance(results, tuple) else [results])]


def _magnitude(array):
    return float(np.abs(array).max(initial=0))


class Expected:
    """Raises what the operators raise if the feed's sizes do not fit the graph."""

    def __init__(self, graph, feed, precision="float32"):
        self._graph, self._feed = graph, feed
        self._rounding = _PRECISION_NOISE.get(precision, 0)
        self._noise = np.random.default_rng(0)
        self.values = self._run(np.float64, lambda node, unrounded, result: result)
        self._shaken = []
        self._has_halves = any(
            x.data_type == TensorProto.FLOAT16
            for x in (*graph.initializer, *(a.t for node in graph.node for a in node.attribute))
        )

    def _run(self, dtype, change, rounding=0):
        given = {x.name: numpy_helper.to_array(x) for x in self._graph.initializer} | self._feed
        values = {name: widened(array, dtype) for name, array in given.items()}
        for node in self._graph.node:
            inputs = [values[name] if name else None for name in node.input]
            if rounding and node.op_type in _WITH_SHAKEN_WEIGHTS:
                inputs[1] = self._with_noise(inputs[1], rounding * _magnitude(inputs[1]))
            first, *others = run_node(node, inputs, dtype)
            unrounded = inputs[0] if node.op_type == "Cast" else first
            if self._fills_float16_cache(node):
                first = first.astype(np.float16).astype(dtype)
            values.update(zip(node.output, [change(node, unrounded, first), *others]))
        return values

    def _fills_float16_cache(self, node):
        if node.op_type != "Concat" or node.input[0] not in self._feed:
            return False
        is_output = any(info.name == node.output[0] for info in self._graph.output)
        return is_output and self._feed[node.input[0]].dtype == np.float16

    def _is_inner_cast(self, node, result):
        return node.op_type == "Cast" and is_float(result) and node.input[0] not in self._feed

    def _shake(self, node, unrounded, result):
        if node.op_type in _QUANTIZERS:  # the least error can send a value to the next step
            ends, is_moved = np.iinfo(result.dtype), self._noise.random(result.shape) < _MOVED
            steps = is_moved * self._noise.choice([-1, 1], result.shape)
            return (result + steps).clip(ends.min, ends.max).astype(result.dtype)
        if node.op_type == "MatMulNBits" and helper.get_node_attr_value(node, "accuracy_level"):
            size = _PRECISION_NOISE["int8"] * _magnitude(result)
        elif node.op_type in _NOISE:
            size = (_NOISE[node.op_type] + self._rounding) * _magnitude(result)
        elif self._fills_float16_cache(node) or self._is_inner_cast(node, result):
            # The least error before a rounding can send it the other way.
            size = np.where(result == unrounded, 0, _HALF_STEP / 2 * np.abs(result))
        else:
            return result
        return self._with_noise(result, size)

    def _with_noise(self, array, size):
        return array + size * (2 * self._noise.random(array.shape, np.float32) - 1)

    def tolerance(self, name):
        exact = self.values[name]
        error = max(_magnitude(exact - values[name]) for values in self._shaken)
        return _SLACK * error + _FLOOR * _magnitude(exact)

    def mismatch(self, results):
        """What is wrong with a model's results, or None."""
        # One shake of a small output may move it little by chance, so a doubt earns some more.
        for count in range(_MOST_SHAKES):
            if count == len(self._shaken):
                self._shaken.append(self._run(np.float32, self._shake, self._rounding))
            if not (problem := self._first_mismatch(results)):
                break
        return problem

    def _first_mismatch(self, results):
        for info in self._graph.output:
            got, wanted = results[info.name], self.values[info.name]
            dtype = helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type)
            if (got.dtype, got.shape) != (dtype, wanted.shape):
                return f"{info.name} is {got.dtype}{got.shape}, not {dtype}{wanted.shape}"
            [node] = [x for x in self._graph.node if info.name in x.output]
            if is_float(got):
                problem = self._differences(got, wanted, self.tolerance(info.name))
            elif node.op_type in ("ArgMax", "TopK"):
                problem = self._wrong_choices(node, got, wanted)
            else:
                problem = self._differences(got, wanted, 0)
            if problem:
                return f"{info.name} has {problem}"
        return None

    def _differences(self, got, wanted, tolerance):
        if self._has_halves and is_float(got):  # an output is rounded
            tolerance = tolerance + np.maximum(_HALF_STEP * np.abs(wanted), 2**-24)
        wrong = np.argwhere(~(np.abs(got - wanted.astype(np.float64)) <= tolerance))
        if not len(wrong):
            return None
        at = tuple(wrong[0].tolist())
        return (
            f"{len(wrong)} of {got.size} wrong, such as {got[at]:.7g} for {wanted[at]:.7g} at {at}"
        )

    def _wrong_choices(self, node, got, wanted):
        """Scores that tie within the tolerance may be chosen in any order."""
        scores, [axis] = (
            self.values[node.input[0]],
            [x.i for x in node.attribute if x.name == "axis"],
        )
        if got.ndim < scores.ndim:
            got, wanted = np.expand_dims(got, axis), np.expand_dims(wanted, axis)
        if ((got < 0) | (got >= scores.shape[axis])).any():
            return "an index out of range"
        if (np.diff(np.sort(got, axis), axis=axis) == 0).any():
            return "an index twice"
        chosen, best = (np.take_along_axis(scores, x, axis) for x in (got, wanted))
        return self._differences(chosen, best, 2 * self.tolerance(node.input[0]))
