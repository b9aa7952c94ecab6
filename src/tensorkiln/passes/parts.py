"""Tensors that lie inside other tensors."""

import dataclasses
from collections.abc import Iterator

from tensorkiln.ir import index
from tensorkiln.ir.expr import Expr
from tensorkiln.ir.tensor import Tensor


@dataclasses.dataclass(frozen=True)
class Subtensor:
    """Starts `offset` bytes into its `whole`.

    It is dense, unless it has a `pitch`: the elements from the start of one row to the next. A row
    is the innermost dimension in memory whose size is not 1.
    """

    whole: Tensor
    offset: Expr
    pitch: int | None


class Subtensors(dict[Tensor, Subtensor]):
    """A whole has no kernel: it is complete when all its parts are. It may be a part itself."""

    def around(self, tensor: Tensor) -> Iterator[Subtensor]:
        """Where a tensor lies, then where its whole does, and so on."""
        while part := self.get(tensor):
            yield part
            tensor = part.whole

    def outermost(self, tensor: Tensor) -> Subtensor:
        """A tensor as a part of the one that owns its memory, which may be itself."""
        found = [Subtensor(tensor, index.ZERO, None), *self.around(tensor)]
        return dataclasses.replace(found[-1], offset=index.add(*(x.offset for x in found)))

    def wholes(self) -> set[Tensor]:
        return {part.whole for part in self.values()}

    def written_for(self, tensor: Tensor) -> list[Tensor]:
        """The tensors that kernels write to make this one: its innermost parts, or else itself."""
        wholes = self.wholes()
        if tensor not in wholes:
            return [tensor]
        innermost = (x for x in self if x not in wholes)
        return [x for x in innermost if any(part.whole is tensor for part in self.around(x))]


def row_dimension(tensor: Tensor) -> int:
    """Of a row-major tensor."""
    return max(n for n, size in enumerate(tensor.shape) if size is not index.ONE)
