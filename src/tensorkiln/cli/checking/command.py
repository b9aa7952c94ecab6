"""Prints what a survey finds."""

from collections.abc import Sequence

from tensorkiln.cli import arguments
from tensorkiln.cli.checking.survey import Blocker, Survey
from tensorkiln.cli.job import exact_shapes, locate
from tensorkiln.cli.onnx_inputs import Declared
from tensorkiln.cli.terminal import abridged, counted, say
from tensorkiln.compiling import Recipe
from tensorkiln.errors import ScheduleError, UnsupportedError, quoted
from tensorkiln.frontend.source import Source
from tensorkiln.pinning import Pins
from tensorkiln.progress import quietly
from tensorkiln.runtime.array_files import with_type
from tensorkiln.target import resolve

_NAMES_WIDTH, _SHOWN_NEEDS = 400, 8


def check_model(
    address: str,
    inputs: Sequence[str],
    shapes: Sequence[str],
    constants: Sequence[str],
    target: str | None,
) -> bool:
    """Whether nothing blocks the model."""
    gpu = resolve(target) if target is not None and resolve(target).gpu else None
    path = locate(address)
    source, declared = Source(path), Declared(path)
    given, values = (
        arguments.given_arrays(inputs, declared.input_names),
        declared.constants(constants),
    )
    sizes = {**exact_shapes(given), **arguments.pinned_shapes(shapes, declared.input_names)}
    first = last = Survey(source, sizes, values)
    # With the values that it would specialise on, the rest of the model can be converted too.
    while known := [name for name in last.pins.values if name in given]:
        for name in known:
            values[name] = with_type(given[name], declared.describe(name, None, "").dtype)
        last = Survey(source, sizes, values)
        first.pins |= last.pins
    if gpu and not last.blockers and not last.needs:
        # What a GPU refuses shows only in the kernels.
        try:
            Recipe(source, values or None, [gpu]).artifact(sizes or None, quietly)
        except (UnsupportedError, ScheduleError) as error:
            last.blockers.append(Blocker(f"target {gpu.name}", str(error)))
    elif gpu:
        say(f"The kernels for {gpu.name} are checked only once the whole model converts.")
    _show_blockers(last.blockers)
    if first.needs:
        say("The model specialises: it compiles on first use, and again for each new value of")
        needs = list(dict.fromkeys(first.needs + last.needs))
        for need in needs[:_SHOWN_NEEDS]:
            say(f"  {need}")
        if len(needs) > _SHOWN_NEEDS:
            say(f"  and {counted(len(needs) - _SHOWN_NEEDS, 'other')}")
        say(f"To compile it ahead of time, add: {first.flags(Pins())}")
        say()
    if last.unconverted:
        say(
            f"Only the operators and attributes of {counted(last.unconverted, 'node')} could be"
            " checked, as their inputs are not known."
        )
    found = counted(len({(x.subject, x.reason) for x in last.blockers}), "blocker")
    say(f"{found if last.blockers else 'No blockers'} in {counted(len(last.nodes), 'node')}.")
    return not last.blockers


def _show_blockers(blockers: Sequence[Blocker]) -> None:
    grouped: dict[str, dict[str, dict[str, None]]] = {}
    for blocker in blockers:
        nodes = grouped.setdefault(blocker.subject, {}).setdefault(blocker.reason, {})
        nodes.update({blocker.node: None} if blocker.node else {})
    for subject, reasons in grouped.items():
        say(subject)
        for reason, nodes in reasons.items():
            say(f"  {reason}")
            if nodes:
                names = abridged(map(quoted, nodes), _NAMES_WIDTH)
                say(f"    {counted(len(nodes), 'node')}: {names}")
        say()
