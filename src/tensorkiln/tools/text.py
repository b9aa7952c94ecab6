"""Plain text for reports. Names from a model are never read as markup or as escape codes."""

from collections.abc import Iterable, Iterator, Sequence


def printable(text: str) -> str:
    """One line, with control and direction characters spelt out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def abridged(names: Iterable[str], width: int) -> str:
    """As many whole names as fit, and at least one."""
    distinct, shown = list(dict.fromkeys(names)), 1
    while shown < len(distinct) and len(", ".join(distinct[: shown + 1])) <= width:
        shown += 1
    rest = f" and {counted(len(distinct) - shown, 'other')}" if shown < len(distinct) else ""
    return ", ".join(distinct[:shown]) + rest


def table(rows: Sequence[Sequence[str]], alignment: str) -> Iterator[str]:
    """A table's lines, with no cell cut or wrapped. `alignment` has `<` or `>` for each column."""
    from rich.cells import cell_len

    lines = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*lines)]
    for line in lines:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(line, widths)]
        cells = [c + gap if side == "<" else gap + c for c, gap, side in zip(line, gaps, alignment)]
        yield "  ".join(cells).rstrip()
