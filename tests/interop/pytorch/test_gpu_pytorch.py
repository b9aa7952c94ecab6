"""PyTorch's CUDA tensors, which operators and the backend do not take."""

import functools

import pytest

import tensorkiln as kiln
from tensorkiln import te

pytestmark = pytest.mark.gpu


def test_pytorch_refuses_cuda_tensors():
    torch = pytest.importorskip("torch")
    from torch._subclasses.fake_tensor import FakeTensorMode

    from tensorkiln.interop.pytorch.backend import compile_graph

    A = te.placeholder((4,))
    operator = kiln.torch_op([A], te.compute((4,), lambda i: -A[i]))
    with FakeTensorMode():
        x = torch.empty(4, device="cuda")
        for call in (functools.partial(operator, x), functools.partial(compile_graph, None, [x])):
            with pytest.raises(kiln.UnsupportedError, match="on the CPU, not on cuda"):
                call()
