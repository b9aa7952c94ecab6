"""`tensorkiln quantize`."""

from collections.abc import Sequence
from typing import Any

from tensorkiln.tools.cli.job import Request
from tensorkiln.tools.cli.terminal import progress_bar, say
from tensorkiln.tools.quantizing.tool import quantize


def quantize_model(
    request: Request, more_samples: Sequence[str] = (), samples: Sequence[str] = (), **options: Any
) -> None:
    """The `options` are keywords of `kiln.quantize`."""
    options |= {"samples": [*more_samples, *samples] or None, "threads": request.threads}
    with progress_bar() as progress:
        report = quantize(request.source, **options, progress=progress)
    for line in report.lines():
        say(line)
