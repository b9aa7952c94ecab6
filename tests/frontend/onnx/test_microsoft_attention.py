"""The com.microsoft operators for attention, against numpy."""

import numpy as np
import pytest

import tensorkiln as kiln
from tests.support.microsoft_models import (
    attend,
    by_heads,
    causal,
    feed_of,
    for_all_sizes,
    ints,
    run,
    turned,
)
from tests.support.onnx_models import assert_same, compiled, model, noise

KEYS = np.arange(3)
RAW = ints(noise(2, 1, 5, 5) > -0.5) | np.eye(5, dtype="int32")
MASKS = {
    "ends": (ints([3, 1]), ints([3, 1])[:, None, None] > KEYS),
    "ends and starts": (ints([3, 2, 1, 0]), np.array([[[0, 1, 1]], [[1, 1, 0]]])),
    "ends and sums": (ints([2, 3, 0, 3, 6, 0, 3, 6]), ints([2, 3])[:, None, None] > KEYS),
    "keys": (ints([[1, 0, 1], [0, 0, 1]]), np.array([[[1, 0, 1]], [[0, 0, 1]]])),
    "queries and keys": (RAW[:, 0, :3, :3].copy(), RAW[:, 0, :3, :3]),
    "longest": (RAW, RAW[:, 0, :3, :3]),
}


@pytest.mark.parametrize("kind", MASKS)
def test_attention_masks(kind):
    mask, shown = MASKS[kind]
    x, weights, bias, extra = noise(2, 3, 5), noise(5, 22), noise(22), noise(1, 2, 3, 3)
    q, k, v = (by_heads(y, 2) for y in np.split(x @ weights + bias, [8, 16], axis=2))
    got = run(
        *("Attention", [x, weights, bias, mask, None, extra]),
        num_heads=2,
        qkv_hidden_sizes=[8, 8, 6],
        mask_filter_value=-3.0,
        scale=0.3,
    )
    assert_same(got, [attend(q, k, v, extra + np.where(shown, 0, -3)[:, None], scale=0.3)])


@pytest.mark.parametrize("shares", [0, 1])
def test_attention_with_rotation_and_a_past(shares):
    x, weights, past = noise(2, 3, 5), noise(5, 48), noise(2, 2, 2, 9 if shares else 4, 8)
    q, k, v = (by_heads(y, 2) for y in np.split(x @ weights, 3, axis=2))
    angles = np.arange(4, 7)[None, :, None] * np.array([1, 0.01])
    q, k = (turned(y, np.cos(angles), np.sin(angles)) for y in (q, k))
    present = np.concatenate([past[..., :4, :], np.stack([k, v]), past[..., 7:, :]], axis=3)
    got = run(
        *("Attention", [x, weights, None, None, past, None, ints(4) if shares else None], 2),
        num_heads=2,
        unidirectional=1,
        do_rotary=1,
        rotary_embedding_dim=4,
        past_present_share_buffer=shares,
    )
    assert_same(got, [attend(q, *present[..., :7, :], causal(3, 7)), present])


@pytest.mark.parametrize("form", ["apart", "by heads", "packed keys", "all packed"])
def test_forms_of_multi_head_attention(form):
    packed, bias = noise(2, 3, 2, 3, 4), noise(24)
    parts = [packed[:, :, :, n].reshape(2, 3, 8) for n in range(3)]
    q, k, v = (by_heads(x + share, 2) for x, share in zip(parts, np.split(bias, 3)))
    inputs = {
        "apart": parts,
        "by heads": [parts[0], k, v],
        "packed keys": [parts[0], packed[:, :, :, 1:], None],
        "all packed": [packed, None, None],
    }[form]
    got = run("MultiHeadAttention", [*inputs, bias], 3, num_heads=2)
    assert_same(got, [attend(q, k, v), k, v])


def test_multi_head_attention_in_a_shared_buffer():
    q, k, v = (noise(1, 2, 8, seed=n) for n in range(3))
    caches = [noise(1, 2, 6, 4, seed=n) for n in range(2)]
    inputs = [q, k, v, None, None, None, *caches, ints([3])]
    model = for_all_sizes("MultiHeadAttention", inputs, 3, {}, num_heads=2, unidirectional=1)
    keys, values = (x.copy() for x in caches)
    keys[:, :, 3:5], values[:, :, 3:5] = by_heads(k, 2), by_heads(v, 2)
    result = attend(by_heads(q, 2), keys[:, :, :5], values[:, :, :5], causal(2, 5))
    assert_same(list(model.run(feed_of(inputs)).values()), [result, keys, values])
    with pytest.raises(kiln.InputError, match="room for 6 tokens, but needs it for 7"):
        model.run(feed_of([*inputs[:-1], ints([5])]))


COS, SIN = noise(12, 3), noise(12, 3, seed=1)


@pytest.fixture(scope="module")
def decoder():
    """Packed, with 4 heads that share 2, rotation and a window."""
    cache = noise(1, 2, 1, 8)
    inputs = [noise(1, 1, 64), None, None, cache, cache, ints([0]), ints(1), COS, SIN]
    labels = {0: ("b", "new", 64), 3: ("b", 2, "past", 8), 4: ("b", 2, "past", 8), 5: ("b",)}
    options = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "local_window_size": 4}
    return for_all_sizes("GroupQueryAttention", inputs, 3, labels, **options)


def step(packed, keys, values, last, total):
    return feed_of([packed, None, None, keys, values, ints(last), ints(total), COS, SIN])


def whole_text(packed):
    length = packed.shape[1]
    q, k, v = np.split(by_heads(packed, 8), [4, 6], axis=1)
    q, k = (turned(x, COS[None, :length], SIN[None, :length]) for x in (q, k))
    return attend(q, k, v, causal(length, length, window=4)), k, v


def test_a_cache_grows_from_nothing(decoder):
    text, caches = noise(2, 8, 64), [noise(2, 2, 0, 8)] * 2
    expected, keys, values = whole_text(text)
    for start, end in [(0, 3), (3, 4), (4, 7), (7, 8)]:
        got = decoder.run(step(text[:, start:end], *caches, [end - 1] * 2, end))
        result, *caches = got.values()
        wanted = [expected[:, start:end], keys[:, :, :end], values[:, :, :end]]
        assert_same([result, *caches], wanted)


def test_a_shared_buffer_is_updated_in_place_whatever_its_unused_rows_hold(decoder):
    text = noise(2, 6, 64)
    expected, keys, values = whole_text(text)
    caches = [np.full((2, 2, 9, 8), np.nan, "float32") for _ in range(2)]
    for cache, known in zip(caches, (keys, values)):
        cache[0, :, :5], cache[1, :, :2] = known[0, :, :5], known[1, :, :2]
    feed = step(text[[0, 1], [5, 2]][:, None], *caches, [5, 2], 6)
    got = decoder.run(feed, out={"out1": caches[0], "out2": caches[1]})
    assert_same([got["out0"][:, 0]], [expected[[0, 1], [5, 2]]])
    assert_same([caches[0][0, :, :6], caches[1][1, :, :3]], [keys[0], values[1, :, :3]])
    assert np.isnan(caches[0][:, :, 6:]).all()


@pytest.mark.parametrize(
    ("last", "total", "room", "message"),
    [
        (5, 5, 9, "seqlens_k is 5"),
        (0, 5, 9, "seqlens_k is 0"),
        (4, 5, 2, "seqlens_k is 4"),
        (2**31 - 1, 5, 9, "seqlens_k is 2147483647"),
        (0, 1, 9, "less than the 2 new tokens"),
        (0, -1, 9, "must not be negative"),
        (12, 13, 20, "index 12 is out of range"),
    ],
)
def test_lengths_from_data_are_checked(decoder, last, total, room, message):
    cache = noise(1, 2, room, 8)
    with pytest.raises(kiln.InputError, match=message):
        decoder.run(step(noise(1, 2, 64), cache, cache, [last], total))


@pytest.mark.parametrize(("dtype", "sink"), [("float32", noise(2)), ("float16", None)])
def test_options_of_grouped_attention(dtype, sink):
    shapes = [(1, 2, 16), (1, 2, 8), (1, 2, 8), (1, 1, 3, 8), (1, 1, 3, 8), (1, 2, 2, 5), [8], [8]]
    arrays = (noise(*shape, seed=n).astype(dtype) for n, shape in enumerate(shapes))
    q, k, v, past_key, past_value, bias, q_gain, k_gain = arrays
    cos, sin, at = COS.astype(dtype), SIN.astype(dtype), np.array([[7, 1]])
    inputs = [q, k, v, past_key, past_value, ints([4]), ints([5]), cos, sin, at, bias, sink]
    got = run(
        *("GroupQueryAttention", [*inputs, None, None, q_gain, k_gain], 3),
        num_heads=2,
        kv_num_heads=1,
        do_rotary=1,
        rotary_interleaved=1,
        softcap=0.5,
        smooth_softmax=1,
    )
    q, k = (
        turned(x / np.sqrt((x * x).mean(3, keepdims=True)) * gain, cos[at], sin[at], True)
        for x, gain in ((by_heads(q, 2), q_gain), (by_heads(k, 1), k_gain))
    )
    keys, values = np.concatenate([past_key, k], 2), np.concatenate([past_value, v[None]], 2)
    result = attend(q, keys, values, bias + causal(2, 5), cap=0.5, sink=0 if sink is None else sink)
    assert_same(got, [result, keys, values], 5e-3 if dtype == "float16" else 2e-5)


def test_rotary_embedding():
    x, at = noise(2, 3, 12), np.array([[0, 5, 2], [11, 1, 1]])
    heads = by_heads(x, 2)
    [got] = run("RotaryEmbedding", [x, np.array([4]), COS, SIN])
    assert_same([by_heads(got, 2)], [turned(heads, COS[None, 4:7], SIN[None, 4:7])])
    cos, sin = COS[:, :2], SIN[:, :2]
    options = {"interleaved": 1, "num_heads": 2, "rotary_embedding_dim": 4}
    got = run("RotaryEmbedding", [heads, at, cos, sin], **options)
    assert_same(got, [turned(heads, cos[at], sin[at], interleaved=True)])
    with pytest.raises(kiln.InputError, match="index -1 is out of range"):
        run("RotaryEmbedding", [x, np.array([-1]), COS, SIN])


def test_tables_for_a_whole_head_are_read_as_onnx_runtime_reads_them():
    heads, at = noise(2, 2, 3, 2 * COS.shape[1]), np.array([[0, 5, 2], [11, 1, 1]])
    got = run("RotaryEmbedding", [heads, at, COS, SIN], num_heads=2, rotary_embedding_dim=4)
    cos, sin = (table.reshape(-1, 2) for table in (COS, SIN))
    assert_same(got, [turned(heads, cos[at], sin[at])])


def test_the_standard_operator_takes_the_first_columns_of_wider_tables():
    text = "(float[2,2,3,8] x) => (y) { y = RotaryEmbedding<rotary_embedding_dim=4>(x, c, s, at) }"
    x, at = noise(2, 2, 3, 8), np.array([[0, 5, 2], [11, 1, 1]])
    got = compiled(model(text, 23, c=COS, s=SIN, at=at))(x)
    assert_same([got], [turned(x, COS[at, :2], SIN[at, :2])])
