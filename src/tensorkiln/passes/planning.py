"""From tensor expressions to a plan: fuse, lay out and cut into kernels, for any target."""

from __future__ import annotations

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence

from tensorkiln.errors.internal import compiler_pass
from tensorkiln.ir.dots import DOTS
from tensorkiln.ir.guard import Guard
from tensorkiln.ir.opaque import Control, Operation
from tensorkiln.ir.tensor import Compute, Tensor, origins_behind, producers_first
from tensorkiln.options.choices import Decisions, decisions_for
from tensorkiln.passes import normalize
from tensorkiln.passes.chains import chain_groups
from tensorkiln.passes.dot_products import Arithmetic, rewrite_products
from tensorkiln.passes.fusion import Fused, fuse
from tensorkiln.passes.grouping import group_stages
from tensorkiln.passes.groups import SINGLE, Group
from tensorkiln.passes.kernels import Kernel, KernelUse, cut_kernels
from tensorkiln.passes.layout import Layouts, aliases, choose_layouts
from tensorkiln.passes.narrow_weights import narrow_weights
from tensorkiln.passes.narrowing import narrow_tensors
from tensorkiln.passes.opaque import FusionBarrier, Nested, Partition, Plan
from tensorkiln.passes.round_operands import round_operands
from tensorkiln.passes.winograd import rewrite_convolutions
from tensorkiln.target.machines import Target

STAGE_PASSES: tuple[Callable[..., Sequence[Tensor]], ...] = (
    narrow_tensors,
    normalize.hoist_reductions,
    normalize.hoist_operands,
    round_operands,
    rewrite_products,
    normalize.fold_constants,
    rewrite_convolutions,
    narrow_weights,
)


def pass_names() -> list[str]:
    """All that a planner does, in order. A plan is right without any of them, only slower."""
    rewrites = [rewrite.__name__ for rewrite in STAGE_PASSES]
    return [*rewrites, "fuse", "choose_layouts", "group_stages", "chain_groups"]


class Planner:
    """Equal kernels are found across all the bodies that it plans."""

    def __init__(
        self,
        skipped: Collection[str] = (),
        target: Target | None = None,
        decisions: Decisions | None = None,
        halves: Mapping[str, str] | None = None,
    ) -> None:
        """Of a target, only what all the levels of one file share may count.

        `halves` gives the 16-bit type of the nodes that a model declares in one.
        """
        halves = self._halves = halves or {}
        has_tensor_cores = bool(target and target.gpu and target.gpu.has_warps)
        self._rounded_nodes = halves if has_tensor_cores else {}
        self._narrow_types = sorted(set(halves.values()))
        if target and not target.gpu and not target.converts_float16:
            # Converting a weight in software would take longer than multiplying by it.
            self._narrow_types = [dtype for dtype in self._narrow_types if dtype != "float16"]
        self._skipped, self._arithmetic = skipped, Arithmetic()
        self._decisions = decisions_for(target, decisions)
        self._on_gpu = bool(target and target.gpu)
        if target is not None:
            rounds = target.precision == "bfloat16"
            self._arithmetic = Arithmetic(DOTS[target.dot_of_bytes], rounds, self._on_gpu)
        if self._on_gpu:  # Winograd's costs are known only for CPUs
            self._skipped = {*skipped, rewrite_convolutions.__name__}
        self._kernels: dict[Hashable, Kernel] = {}

    def plan(
        self, parameters: Sequence[Tensor], cut: Partition, guards: Sequence[Guard]
    ) -> Plan[KernelUse]:
        options: dict[str, dict[str, object]] = {
            round_operands.__name__: {"halves": self._rounded_nodes},
            rewrite_products.__name__: {"arithmetic": self._arithmetic},
            rewrite_convolutions.__name__: {"decisions": self._decisions, "halves": self._halves},
            narrow_weights.__name__: {"dtypes": self._narrow_types},
        }
        for rewrite in STAGE_PASSES:
            if rewrite.__name__ not in self._skipped:
                own = options.get(rewrite.__name__, {})
                with compiler_pass(rewrite.__name__, origins_behind(cut.stored)):
                    cut = cut.rewritten(functools.partial(rewrite, **own))
        outputs = normalize.distinct_outputs(cut.outputs, cut.placeable)
        cut = dataclasses.replace(cut, outputs=outputs)
        stored, epochs = cut.stored, cut.epochs()
        with compiler_pass("fuse", origins_behind(stored)):
            fused = _unfused(stored) if "fuse" in self._skipped else fuse(stored)
        layouts = Layouts()
        if "choose_layouts" not in self._skipped:
            with compiler_pass("choose_layouts", origins_behind(stored)):
                layouts = choose_layouts(fused, stored)
        uses = defaultdict(list)
        for use in self._kernel_uses(fused, layouts, stored, epochs):
            uses[epochs[use.arguments[-1]]].append(use)
        steps: list[KernelUse | FusionBarrier | Nested[KernelUse]] = []
        for number, anchor in enumerate(cut.anchors):
            steps += [*uses[number], self._nested(anchor)]
        return Plan(parameters, outputs, guards, [*steps, *uses[len(cut.anchors)]])

    def _kernel_uses(
        self,
        fused: Mapping[Compute, Fused],
        layouts: Layouts,
        stored: Sequence[Tensor],
        epochs: Mapping[Tensor, int],
    ) -> list[KernelUse]:
        same = {x: source for x, source in aliases(fused, layouts).items() if x not in stored}
        # An alias stays in a group of its own, which is then dropped.
        stored = [*stored, *same, *same.values()]
        epochs = {**epochs, **{x: -1 - number for number, x in enumerate(same)}}
        if "group_stages" in self._skipped:
            groups = [Group(SINGLE, {tensor: ()}) for tensor in fused]
        else:
            with compiler_pass("group_stages", origins_behind(stored)):
                groups = group_stages(fused, stored, epochs)
        if "chain_groups" not in self._skipped:
            with compiler_pass("chain_groups", origins_behind(stored)):
                groups = chain_groups(groups, fused, layouts, stored, self._on_gpu, self._decisions)
        groups = [group for group in groups if group.outputs[0] not in same]
        return [
            dataclasses.replace(use, arguments=tuple(same.get(x, x) for x in use.arguments))
            for use in cut_kernels(fused, groups, layouts, self._kernels)
        ]

    def _nested(self, anchor: FusionBarrier) -> FusionBarrier | Nested[KernelUse]:
        if not isinstance(anchor, Operation) or not isinstance(anchor.work, Control):
            return anchor
        plans = [
            self.plan(body.parameters, Partition.of(body.outputs, body.bindings), body.guards)
            for body in anchor.work.bodies
        ]
        return Nested(anchor, plans)


def _unfused(outputs: Sequence[Tensor]) -> dict[Compute, Fused]:
    return {x: Fused(x.body, x.origins) for x in producers_first(outputs) if isinstance(x, Compute)}
