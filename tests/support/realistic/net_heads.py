"""What models end in. Each function gives scores or features, with the classes last."""

import numpy as np

from tests.support.realistic.net_convolutions import conv
from tests.support.realistic.net_layers import channels_last, linear, softmax, unit_length


def first_token(x, mask):
    return x.take(0, 1) if x.net.chance(0.7) else x.slice(1, 0, 1).squeeze(1)


def last_token(x, mask):
    return x.take(-1, 1) if x.net.chance(0.5) else x.slice(1, -1)


def gathered_token(x, mask):
    """The last token of each row that is no padding, or one that the caller names."""
    net, (batch, length, width) = x.net, x.sizes(0, 1, 2)
    if mask:
        places = mask.reduce("Sum", 1) - 1
    else:
        named = net.input("place", ["batch"], lambda numbers, shape: numbers.integers(0, 99, shape))
        places = named % length
    if net.chance(0.5):
        return x.op("Flatten", axis=2).take(net.arange(0, batch) * length + places, 0)
    return x.op("GatherElements", places.unsqueeze(1, 2).expand(batch, 1, width), axis=1).squeeze(1)


def some_tokens(x, mask):
    return x.slice(1, *x.net.pick((1,), (0, -1), (0, 4), (-3,), (0, x.size(1), 2)))


def every_token(x, mask):
    return x


def mean_of_tokens(x, mask):
    if not mask:
        return x.reduce("Mean", 1)
    weights = mask.unsqueeze(2).op("Expand", x.op("Shape")).cast(x.dtype)
    return (x * weights).reduce("Sum", 1) / weights.reduce("Sum", 1).op(
        "Clip", x.net.constant(1e-4)
    )


def max_of_tokens(x, mask):
    return (x.net.where(mask.unsqueeze(2).equals(0), -1e4, x) if mask else x).reduce("Max", 1)


def weighted_tokens(x, mask):
    return (softmax(linear(x, 1), 1) * x).reduce("Sum", 1)


def statistics(x, mask):
    """A speaker model's mean and deviation."""
    mean = x.reduce("Mean", 1, keep=True)
    variance = ((x - mean) ** 2).reduce("Mean", 1)
    return x.net.concat(1, mean.squeeze(1), (variance + 1e-3).op("Sqrt"))


TOKEN_HEADS = (
    *(first_token, last_token, gathered_token, mean_of_tokens) * 2,
    *(some_tokens, every_token, max_of_tokens, weighted_tokens, statistics),
)


def global_pool(x):
    if x.net.chance(0.6):
        return x.op("GlobalAveragePool").op("Flatten", axis=1)
    return x.reduce(x.net.pick("Mean", "Max"), *range(2, x.ndim))


def flattened(x):
    """Only the sizes that the linear layer was made for are valid."""
    if x.array[0].size > 20_000 or set(x.net.dynamic) - {"batch"}:
        return global_pool(x)
    return linear(x.reshape(x.size(0), x.array[0].size, inferred=x.net.pick(0, 1)), 32)


def boxes(x):
    """A detector's rows for each pixel, at one scale or two. It may add the pixel's place."""
    net, rows = x.net, []
    for stride in range(1, net.pick(2, 3)):
        y = channels_last(conv(x, 12, net.pick(1, 3), stride))
        if net.chance(0.5):
            columns = net.arange(0, y.size(-2)).cast(y.dtype).unsqueeze(1)
            place = (y.slice(-1, 0, 2).op("Sigmoid") * 2 + columns) / 16
            y = net.concat(-1, place, y.slice(-1, 2).op("Sigmoid"))
        rows.append(y.reshape(y.size(0), -1, 6))
    return net.concat(1, *rows)


POOLED_HEADS = (global_pool, global_pool, global_pool, flattened, boxes)


def dense_map(x):
    """Classes or colours for each pixel."""
    net = x.net
    y = conv(x, net.pick(1, 2, 3, 21), net.pick(1, 3))
    if net.chance(0.2):
        y = y.slice(y.ndim - 1, 1, -1)
    ending = net.pick("plain", "sigmoid", "softmax", "argmax")
    if ending == "argmax":
        return y.op("ArgMax", axis=1, keepdims=net.pick(0, 1))
    return softmax(y, 1) if ending == "softmax" else y.op("Sigmoid") if ending == "sigmoid" else y


def _logits(x):
    if x.net.chance(0.25):
        x = linear(x, x.shape[-1]).op("Tanh")
    return linear(x, x.net.pick(1, 2, 10, 100, 1000) if x.ndim == 2 else x.net.pick(2, 9, 100))


def features(x):
    return [x]


def logits(x):
    return [_logits(x)]


def probabilities(x):
    return [_logits(x).op(x.net.pick("Softmax", "LogSoftmax"), axis=-1)]


def embedding(x):
    return [unit_length(x)]


def similarities(x):
    """Of each row with each other, as in a biaffine parser or a contrastive loss."""
    x = x.slice(1, 0, 200) if x.ndim == 3 else x  # the result grows as the square
    order = (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2)
    return [linear(x, 32) @ linear(x, 32).transpose(*order)]


def argmax(x):
    """Of several classes: the best of one needs no work, so no bad index would be met."""
    return [linear(x, x.net.pick(2, 10, 100)).op("ArgMax", axis=x.net.pick(1, -1), keepdims=0)]


def top_k(x):
    """The best classes, or the best of the rows, which may be too few."""
    net, scores = x.net, _logits(x)
    if scores.ndim == 3 and net.chance(0.5):
        scores = scores.reduce("Max", 2)
    if net.chance(0.3):
        scores = softmax(scores)
    k = net.constant([min(net.pick(1, 3, 5), scores.shape[-1])], np.int64)
    return scores.op("TopK", k, axis=-1, largest=int(net.chance(0.9)))


ENDINGS = (features, logits, logits, probabilities, embedding, similarities, argmax, top_k)
