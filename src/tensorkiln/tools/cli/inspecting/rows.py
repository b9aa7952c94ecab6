"""A plan as a flat list of rows, in the order in which they run, with what each reads."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

from tensorkiln.ir.expr import show_shape
from tensorkiln.ir.opaque import Binding, CFunction, Operation, WhileOp
from tensorkiln.ir.tensor import Tensor
from tensorkiln.lowering.program.steps import KernelCall, Step
from tensorkiln.passes.kernels import KernelUse
from tensorkiln.passes.opaque import FusionBarrier, Nested, Plan
from tensorkiln.passes.parts import Subtensors
from tensorkiln.passes.remarks import Remarks
from tensorkiln.pipeline.compilation import Compilation

# A generated kernel; written-out loops or a C function; control flow; the reading of a size.
KERNEL, OPAQUE, CONTROL, SIZE = "kernel", "opaque", "control", "size"
# Where a tensor comes from: the number of a row, or the name of an input.
_Origin = int | str


@dataclasses.dataclass
class Row:
    """`sources` are the rows that it reads. `inputs` and `outputs` name the model's own.

    `remarks` say why its results are stored, and not computed by the kernels that read them.
    """

    kind: str
    title: str
    nodes: Sequence[str] = ()
    depth: int = 0
    results: Sequence[str] = ()
    sources: Sequence[int] = ()
    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()
    remarks: Sequence[str] = ()

    @property
    def is_timed(self) -> bool:
        """Such rows match the steps of a profile, in order."""
        return self.kind in (KERNEL, OPAQUE)


def rows_of(compilation: Compilation) -> list[Row]:
    lister, lowered = _Lister(compilation.remarks or {}), compilation.lowered[compilation.target]
    origins = lister.body(compilation.plan, lowered, list(compilation.graph.inputs), 0)
    for name, origin in zip(compilation.output_names, origins):
        if isinstance(origin, int):
            lister.rows[origin].outputs = (*lister.rows[origin].outputs, name)
    return lister.rows


class _Lister:
    def __init__(self, remarks: Remarks) -> None:
        self.rows: list[Row] = []
        self._remarks = remarks

    def body(
        self,
        plan: Plan[KernelUse],
        lowered: Plan[KernelCall],
        given: Sequence[_Origin | None],
        depth: int,
    ) -> list[_Origin | None]:
        """Lists a plan's steps, and gives the origins of its outputs. Constants have none."""
        origins, sizes_read = dict(zip(plan.parameters, given)), set[Tensor]()
        for step, twin in zip(plan.steps, lowered.steps):
            if not isinstance(step, Binding):
                results = self._step(step, twin, plan.parts, origins, depth)
                wholes = [part.whole for x in results for part in plan.parts.around(x)]
                origins |= dict.fromkeys([*results, *wholes], len(self.rows) - 1)
                self.rows[-1].results = [f"{x.dtype}{show_shape(x.shape)}" for x in results]
                said = (sentence for x in results for sentence in self._remarks.get(x, ()))
                self.rows[-1].remarks = list(dict.fromkeys(said))
            elif step.source and step.value is not step.variable and step.source not in sizes_read:
                sizes_read.add(step.source)
                self._add(Row(SIZE, "read a value", (), depth), [origins.get(step.source)])
        return [origins.get(output) for output in plan.outputs]

    def _step(
        self,
        step: KernelUse | FusionBarrier | Nested[KernelUse],
        twin: Step,
        parts: Subtensors,
        origins: Mapping[Tensor, _Origin | None],
        depth: int,
    ) -> Sequence[Tensor]:
        if isinstance(step, Nested) and isinstance(twin, Nested):
            operation, ends = step.operation, []
            given = [origins.get(tensor) for tensor in operation.inputs]
            titles = ["loop"] if isinstance(operation.kind, WhileOp) else ["if", "else"]
            for title, plan, lowered in zip(titles, step.plans, twin.plans):
                self._add(Row(CONTROL, title, operation.origins, depth), [])
                ends += self.body(plan, lowered, given, depth + 1)
            self._add(Row(CONTROL, f"end {titles[0]}", operation.origins, depth), ends)
            return operation.results
        title = twin.function.name if isinstance(twin, KernelCall) else ""
        if isinstance(step, KernelUse):
            count = len(step.kernel.parameters)
            read = (x for given in step.arguments[:count] for x in parts.written_for(given))
            self._add(Row(KERNEL, title, step.origins, depth), map(origins.get, read))
            return step.arguments[count:]
        assert isinstance(step, Operation)
        title = step.kind.name if isinstance(step.kind, CFunction) else title
        self._add(Row(OPAQUE, title, step.origins, depth), map(origins.get, step.inputs))
        return step.results

    def _add(self, row: Row, origins: Iterable[_Origin | None]) -> None:
        distinct = dict.fromkeys(origins)
        row.sources = [origin for origin in distinct if isinstance(origin, int)]
        row.inputs = [origin for origin in distinct if isinstance(origin, str)]
        self.rows.append(row)
