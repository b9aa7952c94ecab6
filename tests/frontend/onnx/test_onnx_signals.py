"""Fourier transforms, causal convolutions and n-grams."""

import numpy as np
import pytest

import tensorkiln as kiln
from tests.support.onnx_models import assert_same, check, compiled, compiled_once, model, noise


def joined(x):
    return np.float64(x) @ [1, 1j][: x.shape[-1]]


def parted(y):
    return np.float32(np.stack([y.real, y.imag], -1) if np.iscomplexobj(y) else y[..., None])


@pytest.mark.parametrize(
    ("options", "samples", "parts", "length", "exact"),
    [
        ("inverse=0", 1, 1, 1, np.fft.fft),
        ("inverse=1", 12, 2, 10, np.fft.ifft),
        ("onesided=1", 390, 1, 400, np.fft.rfft),
        ("inverse=0", 30000, 2, 30000, np.fft.fft),
        ("onesided=1, inverse=1", 4, 2, 9, np.fft.irfft),
        ("onesided=1, inverse=1", 300, 2, 512, np.fft.irfft),
    ],
)
def test_fixed_lengths(options, samples, parts, length, exact):
    text = f"(float[{samples},2,{parts}] x) => (y) {{ y = DFT<axis=0, {options}>(x, n) }}"
    x = noise(samples, 2, parts) / np.float32(samples**0.5)
    signal = joined(x)
    assert_same([compiled(model(text, 17, n=length))(x)], [parted(exact(signal, length, 0))], 2e-6)


def test_one_compilation_serves_every_length():
    run = compiled_once(model("(float[2,n,2] x) => (y) { y = DFT(x) }"))
    for length in (1, 2, 3, 4, 13, 108, 4096, 4097, 10007):
        x = noise(2, length, 2)
        assert_same([run(x)], [parted(np.fft.fft(joined(x)))], 1e-6)
    with pytest.raises(kiln.InputError, match="length of a transform"):
        run(noise(2, 0, 2))


def test_a_prime_length_of_a_real_signal():
    text = "(float[n,263,1] x) => (y) { y = DFT<axis=1, onesided=1>(x) }"
    run = compiled_once(model(text, 17))
    for rows in (0, 1, 19):
        x = noise(rows, 263, 1)
        assert_same([run(x)], [parted(np.fft.rfft(joined(x)))], 1e-6)


def test_stft_of_a_signal_of_any_length():
    text = "(float[1,n,1] x, int64 step) => (y) { y = STFT(x, step, w) }"
    run, x = compiled_once(model(text, w=noise(16))), noise(1, 50, 1)
    for step in (3, 40):
        frames = np.lib.stride_tricks.sliding_window_view(x[..., 0], 16, 1)[:, ::step]
        assert_same([run(x, np.int64(step))], [parted(np.fft.rfft(frames * noise(16)))])
    with pytest.raises(kiln.InputError, match="must be positive"):
        run(x, np.int64(0))
    with pytest.raises(kiln.InputError, match="a frame of 16 does not fit"):
        run(x[:, :15], np.int64(1))


@pytest.mark.parametrize("parts", [1, 2])
def test_tiny_bins_of_a_steady_frame_keep_their_value(parts):
    window = np.float32(0.5 - 0.5 * np.cos(np.arange(20, dtype="f") * np.float32(np.pi / 10)))
    text = f"(float[1,n,{parts}] x) => (y) {{ y = STFT<onesided=0>(x, step, w) }}"
    levels = noise(200, parts) / 70 + np.float32(0.065)
    y = compiled(model(text, step=20, w=window))(np.repeat(levels, 20, 0)[None])
    exact = joined(levels)[:, None] * np.fft.fft(np.float64(window))
    np.testing.assert_allclose(joined(y[0]), exact, rtol=1e-4)


def test_tiny_bins_of_a_short_complex_transform_keep_their_value():
    x = 1 + noise(50, 20, 2) / 2**20
    y = compiled(model("(float[50,20,2] x) => (y) { y = DFT(x) }"))(x)
    np.testing.assert_allclose(joined(y), np.fft.fft(joined(x)), rtol=1e-4)


def test_mel_weights():
    text = "(int64 bands) => (y) { y = MelWeightMatrix(bands, n, rate, low, high) }"
    proto = model(text, n=400, rate=16000, low=20.0, high=7600.0)
    check(proto, {"bands": np.array(80)}, {"bands": np.array(5)})


def test_a_causal_convolution_carries_its_state_between_chunks():
    inputs = "float[b,c,n] x, float[c,1,3] w, float[b,c,4] past"
    body = 'y, state = CausalConvWithState<dilation=2>(x, w, "", past)'
    run = compiled_once(model(f"({inputs}) => (y, state) {{ {body} }}", 29))
    x, w, state, chunks = noise(2, 3, 9), noise(3, 1, 3), np.zeros((2, 3, 4), np.float32), []
    for chunk in np.split(x, [1, 1, 7], 2):
        y, state = run(chunk, w, state)
        chunks.append(y)
    padded = np.pad(x, [(0, 0), (0, 0), (4, 0)])
    whole = sum(padded[..., 2 * k : 2 * k + 9] * w[..., k] for k in range(3))
    assert_same([np.concatenate(chunks, 2), state], [whole, x[..., -4:]])


@pytest.mark.parametrize(
    ("mode", "expected"), [("TF", [2, 0, 2, 3]), ("IDF", [4, 0, 2, 0.5]), ("TFIDF", [8, 0, 4, 1.5])]
)
def test_ngrams_with_skips_and_weights(mode, expected):
    options = (
        f'mode="{mode}", min_gram_length=1, max_gram_length=2, max_skip_count=1,'
        " pool_int64s=[7, 5, 7, 5], ngram_counts=[0, 2], ngram_indexes=[3, 2, 0],"
        " weights=[0.5, 2.0, 4.0]"
    )
    proto = model(f"(int32[n] x) => (y) {{ y = TfIdfVectorizer<{options}>(x) }}")
    run = compiled_once(proto)
    assert_same([run(np.int32([5, 7, 7, 5, 7]))], [np.float32(expected)])
    assert_same([run(np.int32([]))], [np.zeros(4, np.float32)])
