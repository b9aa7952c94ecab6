"""What the emitter moves out of loops, and what it must leave where it is."""

import contextlib

import pytest

from tensorkiln.codegen.llvm import native
from tensorkiln.codegen.llvm.hoisting import HoistingWriter
from tensorkiln.codegen.llvm.text import Module
from tensorkiln.target.machines import TARGETS

LOAD = "load i64, ptr %p"


@pytest.fixture
def out():
    return HoistingWriter(Module(TARGETS["x86-64-v3"], {}))


def loops_around(out, register):
    """How many have begun before its definition. LLVM also verifies the function."""
    out.finish("void @f(ptr %p, i64 %n, i1 %flag)")
    native.object_code(text := str(out.module), out.module.target)
    return text[: text.index(f"\n{register} = ")].count("i = phi")


def test_arithmetic_is_written_once_before_the_loops_that_it_does_not_depend_on(out):
    with out.loop("0", "4", (), False) as outer, out.loop("0", "4", (), True):
        with out.when("%flag"):
            first = out.emit(f"add i64 {outer.position}, %n")
        assert out.emit(f"add i64 {outer.position}, %n") == first
    assert not out.is_available(first) and loops_around(out, first) == 1


def test_a_branch_does_not_share_its_values_with_the_next(out):
    found = []
    for _ in range(2):
        with out.when("%flag"):
            found.append(out.emit("add i64 %n, 1"))
    assert found[0] != found[1]


@pytest.mark.parametrize(
    ("obstacle", "is_safe", "loops"),
    [
        (None, False, 0),
        ("other store", False, 0),
        ("outer store", True, 1),
        ("inner store", True, 2),
        ("branch", False, 2),
        ("branch", True, 0),
        ("check", False, 2),
        ("check", True, 0),
    ],
)
def test_a_load_passes_no_store_and_nothing_that_guards_it(out, obstacle, is_safe, loops):
    inner = {"inner store": {"p"}, "other store": {"q"}}.get(obstacle, set())
    outer = {"p"} if obstacle == "outer store" else inner
    with out.loop("0", "4", outer, False), out.loop("0", "4", inner, True):
        if obstacle == "check":
            with out.returning_if("%flag"):
                pass
        with out.when("%flag") if obstacle == "branch" else contextlib.nullcontext():
            value = out.read(LOAD, "p", is_safe)
    assert loops_around(out, value) == loops


def test_a_multiple_of_the_innermost_position_is_counted(out):
    with out.loop("2", "4", (), True) as loop:
        value = out.scaled(loop.position, "%n")
        assert out.scaled(loop.position, "%n") == value
    assert loops_around(out, value) == 1
    assert f"{value}.next = add  i64 {value}, %n" in str(out.module)
