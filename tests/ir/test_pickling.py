"""Nodes as bytes for a worker process, and as a key of the cache."""

from tensorkiln import te
from tensorkiln.ir import combiners, index, pickling
from tensorkiln.ir.expr import SPATIAL, Axis, Op, Var
from tensorkiln.ir.rewrite import main_reduction


def summed(name, length=8):
    x, k = te.placeholder((4, length), "float32", name), te.reduce_axis(length, "k")
    return te.compute((4,), lambda i: te.sum(x[i, k], k), "total").node


def test_only_the_structure_decides_the_bytes():
    assert pickling.dumps(summed("a")) == pickling.dumps(summed("b"))
    assert pickling.dumps(summed("a")) != pickling.dumps(summed("a", 9))


def test_shared_nodes_and_built_in_combiners_keep_their_identity():
    total = summed("a")
    [other] = summed("b").inputs
    copy = pickling.loads(pickling.dumps(total, total.inputs), [other])
    assert copy.inputs == (other,)
    assert main_reduction(copy.body).combiner is combiners.plain("sum", "float32")


def test_axes_keep_the_order_of_their_ages():
    old, young = (Axis(name, index.of(4), SPATIAL) for name in "ab")
    b, a, total = pickling.loads(pickling.dumps([young, old, index.add(old, young)]))
    assert a.serial < b.serial and index.add(b, a) is total


def test_depth_is_no_limit():
    value = Var("n", "index", True)
    for _ in range(1500):
        value = Op("max", (value, index.ONE), "index")
    assert pickling.loads(pickling.dumps(value)) is value


def test_terms_whose_digests_collide_have_one_order_whatever_their_ages():
    def total(name, offsets):
        n = Var(name, "index", True)
        a, b = (index.maximum(index.sub(n, offset), 0) for offset in offsets)
        assert a.digest == b.digest
        return repr(index.add(a, b)).replace(name, "n")

    assert total("first", (1, 2)) == total("second", (2, 1))
