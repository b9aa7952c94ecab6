"""RNN, GRU and LSTM against their equations, worked out for one sequence at a time."""

import numpy as np
import onnx
import pytest
from onnx import helper

import tensorkiln as kiln
from tests.support.onnx_models import assert_same, compiled, compiled_once, noise

HIDDEN, DEPTH = 19, 5
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
FUNCTIONS = {
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Tanh": np.tanh,
    "Softsign": lambda x: x / (1 + abs(x)),
    # With the alphas (0.3, 0.9, 0.2) and the betas (0.4, 0.7), in this order.
    "HardSigmoid": lambda x: np.clip(0.3 * x + 0.4, 0, 1),
    "ScaledTanh": lambda x: 0.9 * np.tanh(0.7 * x),
    "LeakyRelu": lambda x: np.where(x < 0, 0.2 * x, x),
}
DEFAULTS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}


def ways_of(attributes):
    return 2 if attributes.get("direction") == "bidirectional" else 1


def weights_of(kind, attributes):
    ways, width = ways_of(attributes), GATES[kind] * HIDDEN
    shapes = {"W": (width, DEPTH), "R": (width, HIDDEN), "B": (2 * width,), "P": (3 * HIDDEN,)}
    return {name: noise(ways, *shape, seed=ord(name)) * 0.4 for name, shape in shapes.items()}


def layer(kind, names, **attributes):
    """`names` are the inputs that are given; the weights among them are constants."""
    weights, ways = weights_of(kind, attributes), ways_of(attributes)
    order = slice(None, None, -1 if attributes.get("layout") else 1)
    state = [*[ways, "b"][order], HIDDEN]
    shapes = {"X": [*["t", "b"][order], DEPTH], "L": ["b"], "H": state, "C": state}
    inputs = [name if name in names else "" for name in "XWRBLHCP"[: 8 if kind == "LSTM" else 6]]
    outputs = ["Y", "Y_h", "Y_c"][: 3 if kind == "LSTM" else 2]
    graph = helper.make_graph(
        [helper.make_node(kind, inputs, outputs, **{"hidden_size": HIDDEN, **attributes})],
        "main",
        [
            helper.make_tensor_value_info(name, 6 if name == "L" else 1, shape)
            for name, shape in shapes.items()
            if name in names
        ],
        [helper.make_tensor_value_info(name, 1, None) for name in outputs],
        [onnx.numpy_helper.from_array(x, name) for name, x in weights.items() if name in names],
    )
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])


def feed_of(names, attributes, steps, lengths):
    state = (ways_of(attributes), len(lengths), HIDDEN)
    feed = {"X": noise(steps, len(lengths), DEPTH), "H": noise(*state), "C": noise(*state, seed=1)}
    if attributes.get("layout"):
        feed = {name: x.swapaxes(0, 1) for name, x in feed.items()}
    feed["L"] = np.array(lengths, np.int32)
    return {name: x for name, x in feed.items() if name in names}


def advance(kind, attributes, functions, x, h, c, W, R, B, P):
    limit = attributes.get("clip", np.inf)
    f, g = (lambda v, fn=fn: fn(np.clip(v, -limit, limit)) for fn in (functions * 2)[:2])
    from_x, from_h = W @ x + B[: len(W)], R @ h + B[len(W) :]
    sums = np.split(from_x + from_h, GATES[kind])
    if kind == "RNN":
        return f(sums[0]), c
    if kind == "GRU":
        z, r = f(sums[0]), f(sums[1])
        recalled = R[-HIDDEN:] @ (r * h) + B[-HIDDEN:]
        recalled = r * from_h[-HIDDEN:] if attributes.get("linear_before_reset") else recalled
        return (1 - z) * g(from_x[-HIDDEN:] + recalled) + z * h, c
    seen = np.split(P, 3)
    i = f(sums[0] + seen[0] * c)
    c = (1 - i if attributes.get("input_forget") else f(sums[2] + seen[2] * c)) * c + i * g(sums[3])
    return f(sums[1] + seen[1] * c) * functions[2](c), c


def expected(kind, names, attributes, feed):
    ways, each, batch_first = ways_of(attributes), len(DEFAULTS[kind]), attributes.get("layout")
    feed = {k: x.swapaxes(0, 1) if batch_first and k != "L" else x for k, x in feed.items()}
    steps, batch, _ = feed["X"].shape
    weights = [x * (name in names) for name, x in weights_of(kind, attributes).items()]
    functions = [FUNCTIONS[name] for name in attributes.get("activations", DEFAULTS[kind] * ways)]
    y = np.zeros((steps, ways, batch, HIDDEN), np.float32)
    last = np.zeros((2, ways, batch, HIDDEN), np.float32)
    for way, sample in np.ndindex(ways, batch):
        state = [feed[k][way, sample] if k in feed else np.zeros(HIDDEN) for k in "HC"]
        times = range(feed["L"][sample] if "L" in feed else steps)
        for t in times[:: -1 if way or attributes.get("direction") == "reverse" else 1]:
            own = functions[way * each : (way + 1) * each]
            x = feed["X"][t, sample]
            state = advance(kind, attributes, own, x, *state, *(a[way] for a in weights))
            y[t, way, sample] = state[0]
        last[:, way, sample] = state if times or "L" not in feed else 0
    if batch_first:
        y, last = y.transpose(2, 0, 1, 3), last.swapaxes(1, 2)
    return [y, *last[: 2 if kind == "LSTM" else 1]]


PARAMETERS = {"activation_alpha": [0.3, 0.9, 0.2], "activation_beta": [0.4, 0.7]}
CASES = [
    ("RNN", "XWRBLH", {"direction": "reverse", "clip": 0.8}),
    ("GRU", "XWRBH", {"direction": "bidirectional", "linear_before_reset": 1, "layout": 1}),
    ("GRU", "XWRBL", {"activations": ["HardSigmoid", "ScaledTanh"], "clip": 0.9, **PARAMETERS}),
    ("LSTM", "XWR", {}),
    ("LSTM", "XWRBHCP", {"input_forget": 1, "layout": 1, "clip": 0.5}),
    (
        "LSTM",
        "XWRBLHCP",
        {
            "direction": "bidirectional",
            "activations": [
                "HardSigmoid",
                "Tanh",
                "ScaledTanh",
                "Sigmoid",
                "LeakyRelu",
                "Softsign",
            ],
            **PARAMETERS,
        },
    ),
]


@pytest.mark.parametrize(("kind", "names", "attributes"), CASES)
def test_one_compilation_serves_every_length_and_batch(kind, names, attributes):
    model = compiled_once(layer(kind, names, **attributes))
    for steps, lengths in [(6, [6, 2, 0, 5]), (1, [1]), (5, [4]), (0, [0, 0]), (3, [])]:
        feed = feed_of(names, attributes, steps, lengths)
        assert_same(list(model.run(feed).values()), expected(kind, names, attributes, feed))


@pytest.mark.parametrize("steps", [0, 1])
def test_fixed_lengths_that_need_no_loop(steps):
    feed = feed_of("XHC", {}, steps, [steps])
    model = compiled(layer("LSTM", "XWRBHC"), shapes={name: x.shape for name, x in feed.items()})
    assert_same(list(model.run(feed).values()), expected("LSTM", "XWRBHC", {}, feed))


def test_a_length_outside_the_sequence_is_refused():
    model = compiled(layer("RNN", "XWRL"))
    for length in (-1, 4):
        with pytest.raises(kiln.InputError, match=f"sequence_lens holds {length}.* 0 to 3"):
            model.run(feed_of("XL", {}, 3, [2, length]))


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"hidden_size": 7}, "axis 1 of input W must have size 21"),
        ({"direction": "up"}, "attribute direction"),
        ({"activations": ["Tanh"]}, "must have 2 entries"),
        ({"activations": ["Tanh", "Cube"]}, 'no activation "Cube"'),
        ({"clip": -1.0}, "clip must be positive"),
    ],
)
def test_bad_attributes_are_named(attributes, message):
    with pytest.raises(kiln.Error, match=message):
        compiled(layer("GRU", "XWR", **attributes))
