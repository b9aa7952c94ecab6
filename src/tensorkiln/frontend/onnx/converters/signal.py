"""Fourier transforms. The window functions are left to ONNX's function bodies."""

from tensorkiln.errors import ModelError
from tensorkiln.frontend.onnx.registry import OnnxNode, converts, forwards_attributes
from tensorkiln.frontend.onnx.tensors import element_type
from tensorkiln.graph.graph import Value
from tensorkiln.graph.ops import fourier
from tensorkiln.graph.ops.elementwise import cast
from tensorkiln.graph.ops.reshape import unsqueeze
from tensorkiln.graph.ops.sizes import normalize_axis, require_rank


@converts("DFT")
def _dft(
    node: OnnxNode,
    x: Value,
    dft_length: Value | None = None,
    *,
    axis: int = 1,
    inverse: int = 0,
    onesided: int = 0,
) -> Value:
    length = node.size(dft_length, "dft_length") if dft_length else None
    require_rank(x.tensor, "the signal", 2)
    node.static_size(x.shape[-1], "whether the signal is real or complex")
    axis = normalize_axis(axis, x.ndim)
    if axis == x.ndim - 1:
        raise ModelError("the last axis holds real and imaginary parts, so it is no signal")
    if length is None:
        length = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    return node.call(
        fourier.dft, x, axis=axis, length=length, inverse=bool(inverse), onesided=bool(onesided)
    )


@converts("DFT", since=20)
@forwards_attributes(_dft)
def _dft_20(
    node: OnnxNode, x: Value, length: Value | None = None, axis: Value | None = None, **flags: int
) -> Value:
    return _dft(node, x, length, axis=node.number(axis, "axis") if axis else -2, **flags)


@converts("STFT")
def _stft(
    node: OnnxNode,
    signal: Value,
    step: Value,
    window: Value | None = None,
    length: Value | None = None,
    *,
    onesided: int = 1,
) -> Value:
    if signal.ndim == 2:  # as torch exports a real signal
        signal = node.call(unsqueeze, signal, axes=(2,))
    require_rank(signal.tensor, "the signal", 3, 3)
    size = node.size(length, "frame_length") if length else signal.shape[1]
    if window:
        require_rank(window.tensor, "the window", 1, 1)
        if length:
            node.check_shapes([size], window=window)
        size = window.shape[0]
    hop = node.size(step, "frame_step")
    frames = node.call(fourier.frames, signal, window, length=size, step=hop, widens=True)
    return node.call(cast, _dft(node, frames, axis=2, onesided=onesided), dtype=signal.dtype)


@converts("MelWeightMatrix", keeps_types=True)
def _mel_weight_matrix(
    node: OnnxNode,
    bands: Value,
    length: Value,
    rate: Value,
    low: Value,
    high: Value,
    *,
    output_datatype: int = 1,
) -> Value:
    return node.call(
        fourier.mel_weights,
        node.scalar(rate, "sample_rate"),
        node.scalar(low, "lower_edge_hertz"),
        node.scalar(high, "upper_edge_hertz"),
        bands=node.size(bands, "num_mel_bins"),
        length=node.size(length, "dft_length"),
        dtype=element_type(output_datatype, "the result"),
    )
