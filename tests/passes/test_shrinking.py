"""Only the part of a tensor that is read is computed."""

import numpy as np
import pytest

import tensorkiln as kiln
from tests.support.networks import parse, weights

LEARNED = weights(w=(32, 48), v=(48, 8))


def classifier(token):
    text = """(float[batch,length,32] x) => (float[batch,8] y) {
        up = MatMul(x, w)
        shares = Softmax(up)
        one = Gather<axis=1>(shares, token)
        y = MatMul(one, v)
    }"""
    return parse(text, **LEARNED, token=np.int64(token))


@pytest.mark.parametrize("token", [0, 2, -1])
@pytest.mark.parametrize("shapes", [None, {"x": (3, 50, 32)}])
def test_one_token_costs_one_row(token, shapes):
    compiled, feed = kiln.compile(classifier(token), shapes=shapes), weights(x=(3, 50, 32))
    powers = np.exp(feed["x"][:, token] @ LEARNED["w"])
    expected = powers / powers.sum(-1, keepdims=True) @ LEARNED["v"]
    np.testing.assert_allclose(compiled(feed["x"]), expected, atol=1e-5)
    assert sum(step.flops for step in compiled.profile(feed)) < 2 * (3 * 2 * 32 * 48)


def test_a_token_that_is_not_there_is_refused():
    with pytest.raises(kiln.InputError, match='"one"'):
        kiln.compile(classifier(2))(np.ones((1, 2, 32), "f"))
