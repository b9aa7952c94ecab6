"""`torch.export` programs as sources."""

import numpy as np
import pytest

import tensorkiln as kiln
from tests.support.torch_models import small_network

torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")


def test_an_exported_program_keeps_its_open_sizes():
    torch.manual_seed(0)
    network, x = small_network(), torch.randn(5, 3, 9, 9)
    program = torch.export.export(network, (x[:2],), dynamic_shapes=[{0: torch.export.Dim("n")}])
    np.testing.assert_allclose(kiln.compile(program)(x), network(x).detach(), atol=1e-5)
    with pytest.raises(kiln.UnsupportedError, match=r"changes .*running_mean.* in place"):
        kiln.compile(torch.export.export(network.train(), (x,)))
