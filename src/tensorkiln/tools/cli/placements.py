"""Shows which nodes a delegate runs, and why the others stay on the CPU."""

from collections.abc import Sequence

from tensorkiln.runtime.delegates.interface import CPU, Delegation, Placement
from tensorkiln.tools.cli.terminal import say, show_table
from tensorkiln.tools.text import abridged, counted

_NAMES_WIDTH = 100


def subgraphs_in(placements: Sequence[Placement]) -> set[str]:
    return {x.place for x in placements} - {CPU}


def show_summary(placements: Sequence[Placement]) -> None:
    nodes = counted(len({x.node for x in placements}), "node")
    if subgraphs := subgraphs_in(placements):
        moved = len({x.node for x in placements if x.place != CPU})
        say(f"The delegate takes {moved} of {nodes}, in {counted(len(subgraphs), 'subgraph')}.")
    else:
        say("The delegate takes no node: the whole model runs on the CPU.")


def show_places(placements: Sequence[Placement]) -> None:
    show_table(
        ("node", "place", "reason"), [(x.node, x.place, x.reason) for x in placements], "<<<"
    )
    say()
    show_summary(placements)


def show_reasons(placements: Sequence[Placement]) -> None:
    """Only what stays, with a line for each reason."""
    groups: dict[str, list[str]] = {}
    for placement in placements:
        if placement.place == CPU:
            groups.setdefault(placement.reason, []).append(placement.node)
    show_summary(placements)
    for reason, nodes in groups.items():
        say(f"  On the CPU: {abridged(nodes, _NAMES_WIDTH)}: {reason}")


def stored_networks(delegation: Delegation) -> str:
    stored = sum(part.stored is not None for part in delegation.parts)
    return f"{stored} of {counted(len(delegation.parts), 'subgraph')} compiled by the driver"
