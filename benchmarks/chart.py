"""Draws the speed-ups that `models.py --json` wrote."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

COLOURS = ("#e0a070", "#a8481c", "#5c2408")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=Path, metavar="ROWS.json")
    parser.add_argument("picture", type=Path, metavar="CHART.svg")
    options = parser.parse_args()
    rows = json.loads(options.rows.read_text())
    models = list(dict.fromkeys(row["model"] for row in rows))
    counts = sorted({row["threads"] for row in rows})
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "chart"})
    figure, axes = plt.subplots(figsize=(8, 3.6), layout="constrained")
    width = 0.8 / len(counts)
    for number, count in enumerate(counts):
        own = [row for row in rows if row["threads"] == count]
        shift = (number + 0.5) * width - 0.4
        bars = axes.bar(
            [models.index(row["model"]) + shift for row in own],
            [row["speed_up"] for row in own],
            width,
            color=COLOURS[number % len(COLOURS)],
            label=f"{count} thread{'s' * (count > 1)}",
        )
        axes.bar_label(bars, fmt="%.2f", fontsize=9)
    axes.axhline(1, color="black", linewidth=1, linestyle="--", label="the faster peer")
    axes.set_xticks(range(len(models)), models, rotation=40, ha="right")
    axes.set_ylabel("speed-up")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(counts) + 1, frameon=False)
    figure.savefig(options.picture, metadata={"Date": None})


if __name__ == "__main__":
    main()
