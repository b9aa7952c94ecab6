"""What `quantize` did, and what it cost in accuracy."""

import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence

from tensorkiln.tools.text import counted, printable, table


@dataclasses.dataclass(frozen=True)
class LayerError:
    """Signal-to-noise ratios in decibels. `snr` needs samples, and `weight_snr` weights."""

    name: str
    operator: str
    snr: float | None
    weight_snr: float | None


@dataclasses.dataclass(frozen=True, repr=False)
class QuantizationReport:
    scheme: str
    samples: int
    layers: Sequence[LayerError]  # the worst first
    outputs: Mapping[str, float]  # each one's signal-to-noise ratio
    kept: Mapping[str, str]  # the products that stay in floats, and why
    files: Mapping[str, int]  # those written, and their sizes

    def lines(self) -> list[str]:
        rows = [(x.name, x.operator, _shown(x.snr), _shown(x.weight_snr)) for x in self.layers]
        rows.insert(0, ("layer", "operator", "result dB", "weights dB"))
        lines = list(table(rows if self.samples else [(*row[:2], row[3]) for row in rows], "<<>>"))
        if self.outputs:
            ratios = [(name, _shown(snr)) for name, snr in self.outputs.items()]
            lines += ["", *table([("output", "dB"), *ratios], "<>")]
        lines += ["", "dB is the ratio of signal to noise: 20 is an error of 10%, and 40 of 1%."]
        reasons = collections.defaultdict(list)
        for name, reason in self.kept.items():
            reasons[reason].append(name)
        for reason, names in reasons.items():
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            lines.append(f"Not quantised, as {reason}: {', '.join(names[:3])}{more}.")
        basis = f", with {counted(self.samples, 'sample')}" if self.samples else ""
        lines.append(f"Quantised {counted(len(self.layers), 'layer')} to {self.scheme}{basis}.")
        lines += [f"Wrote {path} ({size:,} bytes)." for path, size in self.files.items()]
        return list(map(printable, lines))

    def __repr__(self) -> str:
        return "\n".join(self.lines())


def _shown(snr: float | None) -> str:
    return "-" if snr is None else "exact" if snr == math.inf else f"{snr:.1f}"
