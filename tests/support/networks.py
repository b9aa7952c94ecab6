"""Small networks with the structure of real ones, and ways to look at what they compile to."""

import os

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from tensorkiln.ir.expr import THREADS
from tensorkiln.ir.index import ZERO, of
from tensorkiln.ir.loops import PARALLEL, For, walk
from tensorkiln.ir.program import Bind, ReserveArena
from tensorkiln.ir.rewrite import substitute, variables
from tests.support.compiling import compilation_of


def seeds(count):
    return range(int(os.environ.get("TENSORKILN_TEST_SEEDS", count)))


def kinds(compiled, feed):
    return [step.kernel.rstrip("0123456789") for step in compiled.profile(feed)]


def assert_agrees(compiled, model, feed):
    with np.errstate(invalid="ignore"):
        [expected] = ReferenceEvaluator(model).run(None, feed)
    [result] = compiled.run(feed).values()
    scale = np.abs(expected).max(initial=0)
    np.testing.assert_allclose(result, expected, rtol=0, atol=2e-5 * scale, strict=True)
    return result


def program_of(model, shapes):
    [program] = compilation_of(model, shapes).run("assemble").programs.values()
    return program


def at_sizes(expr, threads, **sizes):
    """The value of an index, for some threads and the sizes with these labels."""
    given = {THREADS.name: threads, **sizes}
    return substitute(expr, {x: of(given[x.name]) for x in variables(expr)}).value


def tasks(function, threads, **sizes):
    """Those of each parallel loop, in the first step of the loops around it."""
    loops = [x for x in walk(function.body) if isinstance(x, For) and x.kind == PARALLEL]
    extents = [substitute(x.extent, dict.fromkeys(x.extent.axes, ZERO)) for x in loops]
    return [at_sizes(extent, threads, **sizes) for extent in extents]


def arena_bytes(program, threads, **sizes):
    for step in program.instructions:
        if isinstance(step, ReserveArena):
            return at_sizes(step.size, threads, **sizes)
        if isinstance(step, Bind) and step.variable.name not in sizes:
            sizes[step.variable.name] = at_sizes(step.value, threads, **sizes)


def parse(text, **constants):
    """A model from ONNX's text form. Each node is named after its first output."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 20]> main {text}')
    for node in model.graph.node:
        node.name = node.output[0]
    for name, value in constants.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    return model


def weights(**shapes):
    numbers = np.random.default_rng(0)
    return {name: numbers.standard_normal(shape, "f") / 4 for name, shape in shapes.items()}


def convolutional():
    text = """(float[batch,3,height,width] image) => (float[batch,10] logits) {
        stem = Conv<pads=[1,1,1,1], strides=[2,2]>(image, w_stem)
        normal = BatchNormalization(stem, gain, shift, shift, variance)
        lit = Relu(normal)
        pooled = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(lit)
        wide = Conv(pooled, w_wide, b_wide)
        clipped = Clip(wide, zero, six)
        spread = Conv<group=40, pads=[2,2,2,2], dilations=[2,2]>(clipped, w_spread, b_wide)
        swish = HardSwish(spread)
        narrow = Conv(swish, w_narrow, shift)
        summed = Add(narrow, pooled)
        grouped = Conv<group=2, pads=[1,1,1,1]>(summed, w_grouped)
        mean = GlobalAveragePool(grouped)
        flat = Flatten(mean)
        logits = Gemm<transB=1>(flat, w_out, b_out)
    }"""
    learned = weights(
        w_stem=(20, 3, 3, 3),
        gain=20,
        shift=20,
        w_wide=(40, 20, 1, 1),
        b_wide=40,
        w_spread=(40, 1, 3, 3),
        w_narrow=(20, 40, 1, 1),
        w_grouped=(32, 10, 3, 3),
        w_out=(10, 32),
        b_out=10,
    )
    fixed = {
        "variance": np.linspace(0.5, 2, 20, dtype="f"),
        "zero": np.float32(0),
        "six": np.float32(6),
    }
    return parse(text, **learned, **fixed)


def transformer():
    heads = "\n".join(
        f"""{x}_all = MatMul(x, w_{x})
        {x}_split = Reshape({x}_all, by_head)
        {x} = Transpose<perm=[0,2,{order}]>({x}_split)"""
        for x, order in (("q", "1,3"), ("k", "3,1"), ("v", "1,3"))
    )
    text = f"""(int64[batch,length] ids, int64[batch,length] mask)
        => (float[batch,length,48] hidden) {{
        words = Gather(vocabulary, ids)
        length = Shape<start=1>(ids)
        places = Slice(positions, start, length)
        embedded = Add(words, places)
        x = LayerNormalization(embedded, gain, shift)
        {heads}
        scores = MatMul(q, k)
        kept = Cast<to=9>(mask)
        stretched = Unsqueeze(kept, middle)
        masked = Where(stretched, scores, lowest)
        attention = Softmax(masked)
        mixed = MatMul(attention, v)
        by_token = Transpose<perm=[0,2,1,3]>(mixed)
        joined = Reshape(by_token, whole)
        projected = MatMul(joined, w_out)
        residual = Add(projected, x)
        up = MatMul(residual, w_up)
        activation = Gelu(up)
        down = MatMul(activation, w_down)
        summed = Add(down, residual)
        hidden = LayerNormalization(summed, gain, shift)
    }}"""
    square = dict.fromkeys(["w_q", "w_k", "w_v", "w_out"], (48, 48))
    learned = weights(
        vocabulary=(100, 48),
        positions=(64, 48),
        gain=48,
        shift=48,
        w_up=(48, 100),
        w_down=(100, 48),
        **square,
    )
    fixed = {"start": [0], "by_head": [0, 0, 3, 16], "whole": [0, 0, 48], "middle": [1, 2]}
    return parse(text, **learned, **fixed, lowest=np.float32(-1e9))


def tokens(batch, length):
    """Random tokens. Each row after the first is padded."""
    ids = np.random.default_rng(length).integers(0, 100, (batch, length))
    used = np.maximum(length - 2 * np.arange(batch), 1)
    return {"ids": ids, "mask": (np.arange(length) < used[:, None]).astype(np.int64)}
