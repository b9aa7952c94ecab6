import numpy as np
import onnx


def save(text, path="m.onnx", opset=21, extra="", **weights):
    """A graph's signature and body. A node goes by its type and output, as in `Add:y`."""
    header = f'<ir_version: 10, opset_import: ["" : {opset}{extra}]>'
    model = onnx.parser.parse_model(f"{header} main {text}")
    for name, value in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    onnx.save(model, path)
    return model


def noise(*shape):
    return np.random.default_rng(shape).uniform(-1, 1, shape).astype(np.float32)


def words(text):
    return " ".join(text.split())


# The axes decide the result's shape, and so does the length of `sizes` its rank.
SPECIALISING = """(float[n, 4] x, int64[1] axes, int64[k] sizes) => (y, z) {
    y = ReduceSum <keepdims = 0> (x, axes)
    z = Reshape(x, sizes)
}"""
CONTROL = """(float[4] x, bool flag, int64 trips) => (y, z) {
    y = If (flag) <
        then_branch = yes () => (a) { a = Exp(x) },
        else_branch = no () => (b) { b = Neg(x) }
    >
    z = Loop (trips, "", y) <body = step (int64 i, bool c, float[4] s) => (d, t) {
        d = Identity(c)
        t = Add(s, x)
    }>
}"""
