"""An example of extending tensorkiln. Importing it registers all that it has."""

from pathlib import Path

import numpy as np

import tensorkiln as kiln
from tensorkiln import te

__all__ = ["IntVec", "NDSubClass", "bind_add", "ivec_create", "ivec_get", "ivec_map", "sym_add"]

kiln.load_library(Path(__file__).with_name("libkiln_ext.so"))

bind_add = kiln.get_global_func("kiln_ext.bind_add")
sym_add = kiln.get_global_func("kiln_ext.sym_add")
ivec_create = kiln.get_global_func("kiln_ext.ivec_create")
ivec_get = kiln.get_global_func("kiln_ext.ivec_get")
ivec_map = kiln.get_global_func("kiln_ext.ivec_map")
_ivec_size = kiln.get_global_func("kiln_ext.ivec_size")
_nd_create = kiln.get_global_func("kiln_ext.nd_create")
_nd_info = kiln.get_global_func("kiln_ext.nd_info")
_nd_add = kiln.get_global_func("kiln_ext.nd_add")


@kiln.register_func("kiln_ext.square")
def square(x):
    """C can call this by its name."""
    return x * x


@kiln.register_object("kiln_ext.IntVec")
class IntVec(kiln.Object):
    """Integers that C holds."""

    def __new__(cls, *items):
        return ivec_create(*items)

    def __len__(self):
        return _ivec_size(self)

    def __getitem__(self, i):
        return ivec_get(self, i)

    def __repr__(self):
        return f"IntVec({', '.join(map(str, self))})"


@kiln.register_object("kiln_ext.NDSubClass")
class NDSubClass(kiln.NDArray):
    """A float32 tensor that carries an integer."""

    def __new__(cls, info, values=(0.0,)):
        return _nd_create(info, np.asarray(values, np.float32, order="C"))

    @classmethod
    def create(cls, info, values=(0.0,)):
        return cls(info, values)

    @property
    def additional_info(self):
        return _nd_info(self)

    def __add__(self, other):
        return _nd_add(self, other) if isinstance(other, NDSubClass) else NotImplemented


@kiln.register_op("kiln_ext", "Swish")
def swish(x, *, beta=1.0):
    """A tensor expression, which fuses with its neighbours."""
    return te.compute(x.shape, lambda *at: x[at] / (1 + te.exp(-beta * x[at])))


@kiln.register_op("kiln_ext", "SmoothStep")
def smoothstep(x):
    """A tensor expression that calls C for each element."""

    def element(*at):
        return te.call_extern("float32", "kiln_ext_smoothstep", x[at].astype("float32"))

    return te.compute(x.shape, element)
