"""All that is shown to the user. Text from a model is never read as markup or as an escape."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence


def printable(text: str) -> str:
    """One line, with control and direction characters spelt out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say(line: str = "") -> None:
    print(printable(line), flush=True)


def show_warning(message: Warning | str, *where: object, **more: object) -> None:
    """For `warnings.showwarning`: the place in our source means nothing to the user."""
    print(f"warning: {printable(str(message))}", file=sys.stderr)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def abridged(names: Iterable[str], width: int) -> str:
    """As many whole names as fit, and at least one."""
    distinct, shown = list(dict.fromkeys(names)), 1
    while shown < len(distinct) and len(", ".join(distinct[: shown + 1])) <= width:
        shown += 1
    rest = f" and {counted(len(distinct) - shown, 'other')}" if shown < len(distinct) else ""
    return ", ".join(distinct[:shown]) + rest


def show_table(header: Sequence[str], rows: Sequence[Sequence[str]], alignment: str) -> None:
    """`alignment` has a `<` or a `>` for each column. No cell is ever cut short or wrapped."""
    from rich.cells import cell_len

    lines = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines)]
    for line in lines:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(line, widths)]
        cells = [c + gap if side == "<" else gap + c for c, gap, side in zip(line, gaps, alignment)]
        say("  ".join(cells).rstrip())


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int], None]]:
    """A listener for the compiler's progress, which draws only if stderr is a terminal."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield lambda phase, done, total: None
        return
    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description:<16}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task("compiling", total=None)
        yield lambda phase, done, total: bar.reset(
            task, description=phase, completed=done, total=total
        )
