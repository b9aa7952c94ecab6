"""Models of one com.microsoft node, and numpy's version of attention."""

import numpy as np
from onnx import helper, numpy_helper

from tests.support.onnx_models import compiled, compiled_once


def one_node(op_type, inputs, outputs=1, domain="com.microsoft", labels=None, **attributes):
    """A model and its feed. `labels` gives some inputs, by position, a symbolic shape."""
    names = ["" if x is None else f"in{n}" for n, x in enumerate(inputs)]
    results = [f"out{n}" for n in range(outputs)]
    declared = [
        helper.make_tensor_value_info(
            names[n], helper.np_dtype_to_tensor_dtype(x.dtype), (labels or {}).get(n, x.shape)
        )
        for n, x in enumerate(inputs)
        if x is not None
    ]
    node = helper.make_node(op_type, names, results, "it", domain=domain, **attributes)
    undeclared = list(map(helper.make_empty_tensor_value_info, results))
    opsets = [helper.make_opsetid("", 14), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], "main", declared, undeclared)
    return helper.make_model(graph, opset_imports=opsets), feed_of(inputs)


def with_constants(op_type, inputs, fed, outputs=1, **attributes):
    """As `one_node`, but only the inputs at the positions `fed` are not initializers."""
    proto, feed = one_node(op_type, inputs, outputs, **attributes)
    for info in [x for x in proto.graph.input if int(x.name.removeprefix("in")) not in fed]:
        array = np.asarray(feed.pop(info.name))
        proto.graph.initializer.append(numpy_helper.from_array(array, info.name))
        proto.graph.input.remove(info)
    return proto, feed


def feed_of(inputs):
    return {f"in{n}": x for n, x in enumerate(inputs) if x is not None}


def run(op_type, inputs, outputs=1, **attributes):
    proto, feed = one_node(op_type, inputs, outputs, **attributes)
    return list(compiled(proto).run(feed).values())


def for_all_sizes(op_type, inputs, outputs, labels, **attributes):
    return compiled_once(one_node(op_type, inputs, outputs, labels=labels, **attributes)[0])


def ints(values):
    return np.array(values, np.int32)


def by_heads(x, heads):
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def attend(q, k, v, bias=0.0, scale=None, cap=None, sink=-np.inf):
    """From (batch, head, position, feature) to (batch, position, features)."""
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    scores = q.astype("float64") @ k.swapaxes(2, 3) * (scale or q.shape[3] ** -0.5)
    powers = np.exp((np.tanh(scores / cap) * cap if cap else scores) + bias)
    weights = powers / (powers.sum(3, keepdims=True) + np.exp(np.reshape(sink, (-1, 1, 1))))
    result = (weights @ v).swapaxes(1, 2)
    return result.reshape(*result.shape[:2], -1).astype(q.dtype)


def causal(queries, keys, window=np.inf):
    age = np.arange(keys - queries, keys)[:, None] - np.arange(keys)
    return np.where((age >= 0) & (age < window), 0, -np.inf)


def turned(x, cos, sin, interleaved=False):
    """Each pair of features times a complex number, by (batch, position, pair)."""
    pairs, result = np.arange(cos.shape[-1]), x.copy()
    real, imaginary = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    product = (x[..., real] + 1j * x[..., imaginary]) * (cos + 1j * sin)[:, None]
    result[..., real], result[..., imaginary] = product.real, product.imag
    return result
