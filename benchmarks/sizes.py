"""What dynamic sizes cost against pinned ones, and what an older instruction set costs.

Each model runs on the input in MODEL.npz, and on ones with a quarter and four times the elements.
A ratio is the time of the one compilation with dynamic sizes over that of one for the exact shapes.
"""

import argparse
import math
import os
import statistics
from pathlib import Path

import numpy as np
import peers

import tensorkiln as kiln

SCALES = (0.25, 1, 4)
# Networks that halve an image need its sides to keep their factors of two, up to this.
GRAIN = 32


def scaled(feed: peers.Feed, model: kiln.Model, scale: float) -> peers.Feed:
    """The inputs, cut or repeated along their dynamic axes; along the batch only if it is alone."""
    result = {}
    for info in model.inputs:
        array, axes = feed[info.name], [n for n, x in enumerate(info.shape) if isinstance(x, str)]
        axes = axes[1:] if len(axes) > 1 and axes[0] == 0 else axes
        for axis in axes:
            size = array.shape[axis]
            grain = math.gcd(size, GRAIN) if len(axes) == 2 else 1
            wanted = max(round(size * scale ** (1 / len(axes)) / grain), 1) * grain
            array = np.take(array, range(wanted), axis, mode="wrap")
        result[info.name] = array
    return result


def ratio(slower: kiln.Model, faster: kiln.Model, feed: peers.Feed, rounds: int) -> float:
    calls = {"slower": lambda: slower.run(feed), "faster": lambda: faster.run(feed)}
    # Round by round, since a shared host's speed can change by more than what is measured.
    turns = (peers.race(calls, 1, turn_seconds=0.03) for _ in range(rounds))
    return statistics.median(times["slower"] / times["faster"] for times in turns)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL.onnx")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--target", help="also time this target against the machine's best")
    options = parser.parse_args()
    os.environ["TENSORKILN_CACHE"] = "off"
    print(f"{'':16}", *(f"{scale:6} x" for scale in SCALES), f"  {options.target or ''}")
    for path in options.models:
        own = dict(np.load(path.with_suffix(".npz")))
        dynamic, ratios = kiln.compile(path, threads=options.threads), []
        for scale in SCALES:
            feed = scaled(own, dynamic, scale)
            shapes = {name: array.shape for name, array in feed.items()}
            try:
                pinned = kiln.compile(path, shapes, threads=options.threads)
            except kiln.ModelError:  # such as more tokens than it has positions
                ratios.append(math.nan)
                continue
            ratios.append(ratio(dynamic, pinned, feed, options.rounds))
        if options.target:
            older = kiln.compile(path, target=options.target, threads=options.threads)
            ratios.append(ratio(older, dynamic, own, options.rounds))
        print(f"{path.stem:16}", *(f"{x:8.2f}" for x in ratios), flush=True)


if __name__ == "__main__":
    main()
