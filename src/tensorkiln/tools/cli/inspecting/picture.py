"""The fused graph as one HTML page, with no script and nothing to fetch.

Each step has a row, so nothing overlaps however many there are. A result runs down a lane on the
left until its last reader, like a branch in a picture of a repository's history.
"""

import html
import math
from collections.abc import Sequence

from tensorkiln.tools.cli.inspecting.rows import CONTROL, KERNEL, OPAQUE, Row
from tensorkiln.tools.text import counted, printable

_ROW, _LANE, _INDENT, _BOX, _CHARACTER = 26, 11, 14, 150, 7.3
_MOST_LANES_WIDTH, _RESULT_CHARACTERS, _NODE_CHARACTERS, _SLOWEST = 330, 30, 84, 10
_COLD, _WARM, _HOT = (255, 250, 225), (253, 174, 97), (178, 24, 43)
_STYLE = """body { font: 14px sans-serif; margin: 24px; color: #222; background: #fff }
td, th { padding: 2px 14px 2px 0; text-align: left } .step:hover > .band { fill: #e8f0fe }
.step:target > .band { fill: #cfe0fc } .step { scroll-margin-top: 40vh }"""


def _text(text: str, length: int | None = None) -> str:
    """A long text loses its middle, as names differ at both ends."""
    text = printable(text)
    if length and len(text) > length:
        text = f"{text[: length // 2]}…{text[len(text) - (length - 1) // 2 :]}"
    return html.escape(text)


def _colour(heat: float) -> str:
    low, high, part = (_COLD, _WARM, 2 * heat) if heat < 0.5 else (_WARM, _HOT, 2 * heat - 1)
    return "#" + "".join(f"{round(a + (b - a) * part):02x}" for a, b in zip(low, high))


def _lanes(rows: Sequence[Row]) -> list[int]:
    """For each row, the first lane that no result is passing through."""
    last_reader = {source: number for number, row in enumerate(rows) for source in row.sources}
    busy_until: dict[int, int] = {}
    lanes = []
    for number in range(len(rows)):
        lanes.append(next(n for n in range(len(rows) + 1) if busy_until.get(n, 0) <= number))
        busy_until[lanes[-1]] = last_reader.get(number, number)
    return lanes


class _Drawing:
    def __init__(self, rows: Sequence[Row], times: Sequence[float]) -> None:
        self.rows, self.times, self.total = rows, times, sum(times) or 1.0
        self.slowest = max(times, default=0) or 1.0
        lanes = _lanes(rows)
        spacing = min(_LANE, _MOST_LANES_WIDTH / (max(lanes, default=0) + 1))
        self.xs = [round(10 + lane * spacing, 1) for lane in lanes]
        self.boxes = max(self.xs, default=0) + 18
        self.figures = self.boxes + _BOX + _INDENT * max((x.depth for x in rows), default=0) + 10
        self.results = self.figures + 150
        self.nodes = round(self.results + (_RESULT_CHARACTERS + 2) * _CHARACTER)
        self.width = round(self.nodes + (_NODE_CHARACTERS + 1) * _CHARACTER)

    def svg(self) -> str:
        numbers = range(len(self.rows))
        edges = "".join(self._edge(s, n) for n in numbers for s in self.rows[n].sources)
        dots = (f'<circle cx="{self.xs[n]}" cy="{n * _ROW + _ROW // 2}" r="3.5"/>' for n in numbers)
        return (
            f'<svg width="{self.width}" height="{len(self.rows) * _ROW}" font-family="monospace"'
            f' font-size="12">\n{"".join(map(self._row, numbers))}'
            f'<path d="{edges}" fill="none" stroke="#7b8ea8" stroke-width="1.4"/>\n'
            f'<g fill="#34495e">{"".join(dots)}</g></svg>'
        )

    def _edge(self, source: int, reader: int) -> str:
        start, end = (n * _ROW + _ROW // 2 for n in (source, reader))
        x = self.xs[source]
        return f"M{x} {start}V{end - _ROW // 2}Q{x} {end} {self.xs[reader]} {end}"

    def figure(self, number: int) -> str:
        seconds = self.times[number]
        if not seconds:
            return "not run" if self.rows[number].is_timed else ""
        time = f"{seconds * 1e3:.3f} ms" if self.slowest > 1e-3 else f"{seconds * 1e6:.2f} µs"
        return f"{time} {seconds / self.total:6.1%}"

    def _row(self, number: int) -> str:
        row, top = self.rows[number], number * _ROW
        heat, left = math.sqrt(self.times[number] / self.slowest), self.boxes + row.depth * _INDENT
        fill = _colour(heat) if self.times[number] else "#dbe7f6" if row.kind == CONTROL else "#eee"
        dashes = {KERNEL: "none", OPAQUE: "5 3"}.get(row.kind, "1 2")
        ends = [f"from {x}" for x in row.inputs] + [f"to {x}" for x in row.outputs]
        names = ", ".join(row.nodes) + (f" ({', '.join(ends)})" if ends else "")
        tip = "\n".join(map(_text, (row.title, *row.results, *row.nodes, *ends)))
        cells = (
            (left + 6, _text(row.title, 19), f'fill="{"#fff" if heat > 0.7 else "#111"}"'),
            (self.results - 14, self.figure(number), 'text-anchor="end" xml:space="preserve"'),
            (self.results, _text(" ".join(row.results), _RESULT_CHARACTERS), 'fill="#666"'),
            (self.nodes, _text(names, _NODE_CHARACTERS), 'fill="#222"'),
        )
        nesting = "".join(f"M{self.boxes + n * _INDENT + 5} {top}v{_ROW}" for n in range(row.depth))
        return (
            f'<g class="step" id="step{number}"><title>{tip}</title>'
            f'<rect class="band" y="{top}" width="{self.width}" height="{_ROW}"'
            f' fill="{"#fafafa" if number % 2 else "#fff"}"/>'
            f'<path d="M{self.xs[number]} {top + _ROW // 2}H{left}" stroke="#e3e3e3"/>'
            + (f'<path d="{nesting}" stroke="#9db8dc" stroke-width="3"/>' if nesting else "")
            + f'<rect x="{left}" y="{top + 3}" width="{_BOX}" height="{_ROW - 6}" rx="4"'
            f' fill="{fill}" stroke="#555" stroke-dasharray="{dashes}"/>'
            + "".join(f'<text x="{x}" y="{top + 17}" {how}>{text}</text>' for x, text, how in cells)
            + "</g>\n"
        )


def page(title: str, note: str, rows: Sequence[Row], seconds: Sequence[float]) -> str:
    """`seconds` has an entry for each row that is timed."""
    measured = iter(seconds)
    times = [next(measured) if row.is_timed else 0.0 for row in rows]
    drawing = _Drawing(rows, times)
    slowest = sorted((n for n, time in enumerate(times) if time), key=lambda n: -times[n])
    table = "".join(
        f'<tr><td><a href="#step{n}">{_text(rows[n].title)}</a></td><td>{drawing.figure(n)}</td>'
        f"<td>{_text(', '.join(rows[n].nodes), _NODE_CHARACTERS)}</td></tr>\n"
        for n in slowest[:_SLOWEST]
    )
    return f"""<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{_text(title)}</title><style>{_STYLE}</style></head><body>
<h1>{_text(title)}</h1>
<p>{counted(len(seconds), "step")}, {sum(seconds) * 1e3:.3f} ms. {_text(note)}</p>
<h2>Slowest steps</h2>
<table><tr><th>kernel</th><th>time</th><th>nodes</th></tr>
{table}</table>
<h2>Fused graph</h2>
<p>Steps run from the top down, and lines carry their results. A darker box took longer; in a loop,
that is the time of all its turns. A dashed box is an opaque step, and a blue one is control flow.
Point at a row to see all its nodes.</p>
{drawing.svg()}
</body></html>
"""
