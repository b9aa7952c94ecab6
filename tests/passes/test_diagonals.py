"""What depends only on the distance between two positions is stored once for each distance."""

import numpy as np

import tensorkiln as kiln
from tests.support.networks import arena_bytes, parse, program_of, weights

TABLE = weights(table=(9, 3))


def biased(combination):
    text = f"""(float[3,n,m] x) => (float[3,n,m] y) {{
        shape = Shape(x)
        rows = Gather(shape, one)
        columns = Gather(shape, two)
        down = Range(zero, rows, one)
        across = Range(zero, columns, one)
        column = Unsqueeze(down, second)
        distance = {combination}(across, column)
        bucket = Clip(distance, least, most)
        looked_up = Gather(table, bucket)
        bias = Transpose<perm=[2,0,1]>(looked_up)
        once = Add(x, bias)
        y = Mul(once, bias)
    }}"""
    return parse(text, **TABLE, zero=0, one=1, two=2, second=[1], least=-4, most=4)


def test_a_bias_by_distance_at_any_size():
    for combination, sign in (("Sub", -1), ("Add", 1)):
        compiled = kiln.compile(biased(combination))
        for n, m in [(0, 4), (3, 0), (1, 1), (1, 20), (37, 5), (18, 18)]:
            [x] = weights(x=(3, n, m)).values()
            distance = np.arange(m) + sign * np.arange(n)[:, None]
            bias = TABLE["table"][distance.clip(-4, 4)].transpose(2, 0, 1)
            np.testing.assert_allclose(compiled(x), (x + bias) * bias, atol=1e-6, strict=True)


def test_its_memory_is_in_proportion_to_the_length():
    assert 0 < arena_bytes(program_of(biased("Sub"), None), threads=2, n=4096, m=4096) < 4096 * 64
