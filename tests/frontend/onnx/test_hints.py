import numpy as np
import onnx
import pytest

import tensorkiln as kiln
from tensorkiln.frontend.onnx.importer import import_onnx
from tensorkiln.frontend.onnx.source import Source
from tensorkiln.ir import bounds


def model_of(inputs, body="y = Identity(x)"):
    return onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : 20]> g ({inputs}) => (float y) {{ {body} }}'
    )


def estimates(inputs, **options):
    graph = import_onnx(Source(model_of(inputs)), **options)
    return [[*map(bounds.estimate, x.tensor.node.shape)] for x in graph.inputs.values()]


@pytest.mark.parametrize("assumes", [True, False])
@pytest.mark.parametrize(
    "inputs, expected",
    [
        ("int64[b, n] x", [[1, 128]]),
        ("float[b, n] x", [[1, 65536]]),
        ("float[b, 80, n] x", [[1, 80, 128]]),
        ("float[b, 3, h, w] x", [[1, 3, 256, 256]]),
        ("uint8[?, ?, ?, 3] x", [[1, 256, 256, 3]]),
        ("float[b, 1, d, h, w] x", [[1, 1, 40, 40, 40]]),
        ("float[n, batch_size, 64] x", [[128, 1, 64]]),
        ("int64[m, k] x, int64[k, n] w", [[1, 128], [128, 128]]),
        ("float[b, n] x, int64[b, n] tokens", [[1, 128], [1, 128]]),
    ],
)
def test_sizes_get_hints_from_their_roles(inputs, expected, assumes):
    assert estimates(inputs, assumes=assumes) == expected


@pytest.mark.parametrize("assumes", [True, False])
def test_a_users_hint_reaches_every_axis_with_its_label(assumes):
    inputs, hints = "int64[b, n] x, float[b, n, m] mask", {"x": (8, None)}
    assert estimates(inputs, size_hints=hints, assumes=assumes) == [[8, 128], [8, 128, 256]]


def test_a_hint_binds_no_size():
    model = kiln.compile(model_of("float[b, n] x", "y = Softmax(x)"), size_hints={"x": (8, 3)})
    for shape in [(8, 3), (1, 100), (0, 5)]:
        result = model(np.zeros(shape, "f"))
        assert result.shape == shape
        np.testing.assert_allclose(result, 1 / shape[1], rtol=1e-6)


@pytest.mark.parametrize(
    "hints, message",
    [
        ([1, 2], "size_hints must be a dict"),
        ({"z": (1, 2)}, 'size_hints names "z", which is no input'),
        ({"x": (1,)}, "has 2 axes"),
        ({"x": (1, 5)}, "fixed at 4 in the file, but size_hints gives 5"),
        ({"x": 8}, 'the size hint for "x" must be a tuple'),
        ({"x": (-1, 4)}, 'the size hint for "x" must be a tuple'),
        ({"x": ("n", 4)}, 'the size hint for "x" must be a tuple'),
    ],
)
def test_bad_hints_are_refused(hints, message):
    with pytest.raises(kiln.InputError, match=message):
        kiln.compile(model_of("float[b, 4] x"), size_hints=hints)
