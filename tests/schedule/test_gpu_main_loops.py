"""The machine code of products, against that of a hand-written kernel which ran on an H100."""

import numpy as np
import pytest

import tensorkiln as kiln
from tensorkiln import te
from tensorkiln.target.gpu_costs import BlockTile
from tests.support.cuda import sass
from tests.support.gpu_products import convolution, dense, force_tile, prefer_splits, whole
from tests.support.networks import parse

pytestmark = pytest.mark.gpu

# For its tiles: the instructions of its main loop for sm_90a, and those among them that multiply.
HAND_WRITTEN = {
    BlockTile(False, 32, 32, 2, 2, 8): (69, {"HMMA.16816.F32": 8}),
    BlockTile(False, 128, 128, 2, 2, 3): (321, {"HMMA.16816.F32": 128}),
    BlockTile(True, 64, 32, 4, 1, 8): (111, {"HGMMA.64x32x16.F32": 4}),
    BlockTile(True, 128, 256, 8, 1, 4): (173, {"HGMMA.64x256x16.F32": 4}),
}


def product_kernel(compile, tile, monkeypatch):
    force_tile(monkeypatch, tile)
    prefer_splits(monkeypatch, 1)
    *_, kernel = (x for x in sass.kernels_of(compile) if x.code.count("[HI]G?MMA"))
    assert not kernel.spilt_bytes and not kernel.is_serialised
    return kernel


def compiler(problem):
    return lambda: kiln.compile(problem.model, target="cuda-sm_90a")


@pytest.mark.parametrize("tile", HAND_WRITTEN, ids=lambda x: f"{x.rows}x{x.columns}")
@pytest.mark.parametrize(
    ("problem", "most"),
    [
        (lambda: dense((256,), 1536, 768), 1.25),
        (lambda: convolution((2, 128, 14, 14), 768, 3), 1.6),
    ],
    ids=["product", "convolution"],
)
def test_a_main_loop_is_about_as_short_as_by_hand(problem, most, tile, monkeypatch):
    loop = product_kernel(compiler(problem()), tile, monkeypatch).main_loop()
    length, products = HAND_WRITTEN[tile]
    print(f"{tile}: {len(loop)} instructions, and {length} by hand")
    assert loop.opcodes("HG?MMA") == products
    assert len(loop) <= most * length
    assert loop.count(r"LDGSTS\S*\.128") == (tile.rows + tile.columns) * 8 // tile.threads
    assert not loop.count(r"LDG\.|STS")


def test_six_promoted_products_take_no_more_than_by_hand(monkeypatch):
    """There each took 132 instructions, as it fetched its own tiles."""
    problem, tile = dense((256,), 768, 768, "float"), BlockTile(True, 64, 32, 4, 1, 3)
    loop = product_kernel(compiler(problem), tile, monkeypatch).main_loop()
    assert loop.opcodes("HGMMA") == {"HGMMA.64x32x16.F32.BF16": 6 * 4}
    assert len(loop) <= 6 * 132 / 2


def test_the_largest_tile_is_not_serialised_where_its_loop_may_be_skipped(monkeypatch):
    m, n, depth = 500, 400, te.var("k")
    A, B = te.placeholder((m, depth), "float16"), te.placeholder((n, depth), "float16")
    k = te.reduce_axis(depth)
    C = te.compute(
        (m, n), lambda i, j: te.sum(A[i, k].astype("float32") * B[j, k].astype("float32"), axis=k)
    )
    tile = BlockTile(True, 256, 192, 8, 1, 4)
    kernel = product_kernel(lambda: kiln.build([A, B], C, target="cuda-sm_90a"), tile, monkeypatch)
    assert kernel.main_loop().count("HGMMA") == 8


def test_a_test_of_the_whole_block_does_not_serialise_its_products(cuda_stand_in, monkeypatch):
    """Without padding, the formula of a short signal's windows is negative, so blocks test it."""
    model = parse(
        """(float16[b,64,n] x) => (float16[] y) {
        rectified = Relu(x)
        y = Conv<strides=[2]>(rectified, w)
    }""",
        w=whole((64, 64, 5), "float16"),
    )
    tile, x = BlockTile(True, 64, 32, 4, 1, 3), whole((2, 64, 150), "float16")
    product_kernel(lambda: kiln.compile(model, target="cuda-sm_90a"), tile, monkeypatch)
    cuda_stand_in.settings.capability = 90
    results = (kiln.compile(model, target=target)(x) for target in ("cuda-sm_90a", None))
    np.testing.assert_array_equal(*results)


def test_weights_come_before_the_wait_and_results_leave_in_vectors(monkeypatch):
    problem, tile = dense((128,), 768, 768, residual=True), BlockTile(True, 64, 32, 4, 1, 8)
    code = product_kernel(compiler(problem), tile, monkeypatch).code
    early = sass.Code(code.instructions[: code.instructions.index("ACQBULK")])
    # Six steps of two copies, and the bias.
    assert early.count("LDGSTS") == 12 and early.count(r"LDG\.")
    assert set(code.opcodes("STG")) == {"STG.E.128"}
