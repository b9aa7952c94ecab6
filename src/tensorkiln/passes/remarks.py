"""Optimisation remarks: why a producer was not fused with its readers."""

from tensorkiln.ir.tensor import Tensor

# For each tensor, one plain sentence from each pass that left it apart.
Remarks = dict[Tensor, list[str]]


def remark(remarks: Remarks | None, tensor: Tensor, sentence: str) -> None:
    if remarks is not None:
        remarks.setdefault(tensor, []).append(sentence)
