"""Values, errors and signatures, from Python to C and back."""

import copy
import inspect
import math
import pickle
import re

import ml_dtypes
import numpy as np
import pytest

import tensorkiln as kiln
from tensorkiln import te


@kiln.register_object("probe.Named")
class Named(kiln.Object):
    pass


@kiln.register_object("probe.Tensor")
class Tagged(kiln.NDArray):
    pass


class OnlyDLPack:
    def __init__(self, array):
        self.__array = array

    def __dlpack__(self, **options):
        return self.__array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.__array.__dlpack_device__()


def refused(text):
    return pytest.raises(kiln.ExtensionError, match=re.escape(text))


PLAIN = [
    None,
    True,
    False,
    0,
    -(2**63),
    2**63 - 1,
    -0.0,
    math.inf,
    math.nan,
    "",
    "naïve ✓",
    b"a\0b",
]


@pytest.mark.parametrize("value", [*PLAIN, [], [1, [2.5, "x", [None]], b""]], ids=repr)
def test_plain_values_cross_both_ways(probe, value):
    assert repr(probe.rebuild(value)) == repr(value)
    assert repr(probe.call(lambda x: [x], value)) == repr([value])


def test_near_relatives_of_plain_values(probe):
    given = (np.int8(3), np.float32(0.5), np.True_, bytearray(b"x"))
    assert repr(probe.rebuild(given)) == repr([3, 0.5, True, b"x"])
    assert probe.echo("a\0b") == "a\0b"


def test_other_values_come_back_as_themselves(probe):
    tensor = te.placeholder((2,))
    values = [np.ones(2), probe.box(1), probe.echo, len, te.var("n"), tensor, tensor.node]
    assert [probe.kind(value) for value in values] == [7, 8, 9, 9, 10, 10, 10]
    assert all(probe.echo(value) is value for value in values)
    assert all(a is b for a, b in zip(probe.unbox(probe.box(values)), values, strict=True))


def test_values_that_cannot_cross(probe):
    circle = []
    circle.append(circle)
    for value, message in [
        ({}, "a dict cannot be passed to C"),
        ([1, [set()]], "a set cannot be passed to C"),
        (2**63, "must fit in 64 bits"),
        ("\ud800", "valid Unicode"),
        (circle, "may not hold themselves"),
        (np.array(["a"]), "cannot have type <U1"),
        (np.ones(2, ">f4"), "cannot have type >f4"),
        (np.zeros(9, "u1")[1:].view("f4"), "not aligned"),
    ]:
        with refused(message):
            probe.echo(value)
        with refused(message):
            probe.call(lambda value=value: value)


@pytest.mark.parametrize(("dtype", "code"), [("?", 6), ("i1", 0), ("u8", 1), ("f2", 2), ("c8", 5)])
def test_tensors_are_not_copied(probe, dtype, code):
    array = np.ones((4, 6), dtype)[1:, ::-2]
    for given in (array, OnlyDLPack(array), kiln.NDArray(array)):
        seen = [array.ctypes.data, [3, 3], [6, -2], code, 8 * array.itemsize, False]
        assert probe.describe(given) == seen
        back = probe.rebuild(given)
        assert type(back) is kiln.NDArray and (back.shape, back.dtype) == ((3, 3), dtype)
        assert np.from_dlpack(back).__array_interface__ == array.__array_interface__


def test_bfloat16_crosses_as_dlpack_names_it(probe):
    array = np.arange(6).astype(ml_dtypes.bfloat16)[::2]
    for given in (array, OnlyDLPack(kiln.NDArray(array))):
        assert probe.describe(given) == [array.ctypes.data, [3], [2], 4, 16, False]
        assert probe.rebuild(given).numpy().tolist() == [0, 2, 4]
    takes_bfloat16 = probe.declare("tensor[bfloat16] x")
    assert takes_bfloat16(array.copy())[0].dtype == ml_dtypes.bfloat16
    with refused("must be tensor[bfloat16]"):
        takes_bfloat16(np.ones(3, "float16"))


@pytest.mark.parametrize("shape", [(), (0, 3)])
def test_tensors_with_no_axes_or_elements(probe, shape):
    np.testing.assert_array_equal(probe.rebuild(np.ones(shape)), np.ones(shape), strict=True)


def test_c_writes_only_where_it_may(probe):
    array = np.zeros((2, 2), np.float32)
    probe.fill(array, 7)
    assert (array == 7).all()
    frozen = np.broadcast_to(array, (2, 2))
    assert probe.describe(frozen)[-1] is True
    for bad, text in [(frozen, "read-only"), (array.T, "strided"), (np.ones(1), "tensor[float64]")]:
        with refused(f"argument 1 must be out[float32], not a {text}"):
            probe.fill(bad, 0)


def test_objects_arrive_as_their_class(probe):
    named, plain = probe.box(1, "probe.Named"), probe.box(1)
    assert (type(named), named.type_key) == (Named, "probe.Named")
    assert (type(plain), plain.type_key) == (kiln.Object, "probe.Box")
    assert [probe.is_box(value) for value in (plain, named, 3)] == [True, False, False]
    with refused("only its library can make a Named"):
        Named()
    for duplicate in (copy.copy, pickle.dumps):
        for value in (named, probe.echo):
            with refused("cannot copy or pickle"):
                duplicate(value)


def test_a_subclass_of_ndarray_is_still_a_tensor(probe):
    x = probe.tensor("field")
    assert type(probe.call(lambda y: y, x)) is Tagged and probe.unbox(x) == "field"
    assert np.from_dlpack(x).tolist() == [1, 2, 3]
    probe.fill(x, 4)
    source = te.placeholder((3,))
    assert kiln.build([source], te.compute((3,), lambda i: source[i] + 1))(x).tolist() == [5] * 3
    assert not np.shares_memory(np.array(x), x) and np.asarray(x, "f8").dtype == "f8"


def test_classes_that_do_not_fit(probe):
    with refused("must derive from kiln.Object"):
        kiln.register_object("probe.Other")(dict)
    with refused("takes a type key"):
        kiln.register_object(Named)
    with refused(f'type key "probe.Named" is already registered, by module "{__name__}"'):
        kiln.register_object("probe.Named")(Named)
    with refused("Named must derive from kiln.NDArray"):
        probe.tensor(None, "probe.Named")
    with refused("make it with kiln_tensor"):
        probe.box(None, "probe.Tensor")


def test_c_builds_ir(probe):
    a, b = te.var("a"), te.var("b")
    assert kiln.ir.structural_equal(probe.call_global("te.add", a, b), a + b)
    assert kiln.ir.structural_equal(probe.call_global("te.lt", 2, a), a > 2)
    assert probe.call_global("te.dtype", probe.call_global("te.astype", 2, "int8")) == "int8"
    x = te.placeholder((a, 2))
    assert kiln.build([x], probe.doubled(x))([[1, 2], [3, 4]]).tolist() == [[2, 4], [6, 8]]
    with pytest.raises(kiln.ModelError, match=r"te\.shape takes a te\.Tensor"):
        probe.doubled(a)


def test_one_registry_serves_both_sides(probe):
    @kiln.register_func("values.decorated")
    def decorated(x):
        return x + 1

    assert kiln.register_func("values.called", abs) is abs
    probe.publish("values.from_c", probe.wrap(decorated))
    assert probe.call_global("values.decorated", 1) == kiln.get_global_func("values.from_c")(1) == 2
    assert probe.call_global("values.called", -3) == 3
    with refused('function "values.called" is already registered'):
        probe.publish("values.called", len)


def test_bad_names(probe):
    with refused('no global function "probe.ecko"; did you mean "probe.echo"?'):
        kiln.get_global_func("probe.ecko")
    with refused('no global function "absent"; load the extension'):
        probe.call_global("absent")
    with refused('"probe.echo" is already registered, by the extension probe (libprobe.so)'):
        kiln.register_func("probe.echo", len)
    for name, function, text in [
        ("te.add", len, "built in"),
        ("values.number", 3, "int is not a function"),
        ("", len, "not empty"),
        (len, len, "takes a name"),
    ]:
        with refused(text):
            kiln.register_func(name, function)


@pytest.mark.parametrize("kind", [IndexError, ValueError, kiln.InputError, kiln.ExtensionError])
def test_an_error_of_c_keeps_its_kind_and_message(probe, kind):
    message = "100% wrong ✓" * 500
    with pytest.raises(kind) as caught:
        probe.call(probe.fail, kind.__name__, message)
    assert (type(caught.value), str(caught.value)) == (kind, message)


@pytest.mark.parametrize("kind", ["Oops", "SystemExit", "print", "UnicodeDecodeError"])
def test_other_kinds_stay_in_the_message(probe, kind):
    with refused(f"{kind}: no"):
        probe.fail(kind, "no")


@pytest.mark.parametrize("error", [KeyError("lost"), KeyboardInterrupt("lost")], ids=repr)
def test_an_error_of_python_passes_through_c_as_itself(probe, error):
    def fail():
        raise error

    assert probe.attempt(fail) == [type(error).__name__, "lost"]
    with pytest.raises(type(error)) as caught:
        probe.call(probe.call, fail)
    assert caught.value is error


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("padding", range(0, 48, 5))
def test_endless_recursion_through_c_is_an_error(probe, padding):
    """Python frames between the calls decide which limit comes first, and in which function."""
    call = probe.call

    def padded(frames):
        return padded(frames - 1) if frames else call(again)

    def again():
        return padded(padding)

    with pytest.raises(RecursionError, match="recursion"):
        again()
    assert probe.echo(1) == 1


def test_calls_nest_a_hundred_times(probe):
    def nest(depth):
        return probe.call(lambda: nest(depth - 1)) + 1 if depth else 0

    assert nest(100) == 100
    with refused("nest up to 100 times"):
        nest(101)


def test_mistakes_in_c_are_errors(probe):
    with refused("kiln_call needs a function, not a"):
        probe.call(3)
    probe.remember_without_retaining("gone")
    with refused("store what kiln_retain gives"):
        probe.remember_without_retaining(None)


def test_a_signature_fills_in_and_converts(probe):
    function = probe.declare("float x, list[float]|none y=None, *, str mode='a'")
    assert repr(function(1)) == repr([1.0, None, "a"])
    assert repr(function(mode="b", y=(1, 2.5), x=2)) == repr([2.0, [1.0, 2.5], "b"])
    assert list(inspect.signature(function).parameters) == ["x", "y", "mode"]
    assert repr(probe.declare("str, float|int...")("a", 1, 2.0)) == repr(["a", 1, 2.0])


@pytest.mark.parametrize(
    ("signature", "arguments", "message"),
    [
        ("int a, int b", [1], "got 1 argument: missing a required argument: 'b'"),
        ("", [1, 2], "got 2 arguments: too many"),
        ("int", [1.0], "argument 1 must be int, not float"),
        ("int", [True], "argument 1 must be int, not bool"),
        ("str, int...", ["a", 1, None], "argument 3 must be int, not none"),
        ("list[int]", [[1, "a"]], "argument 1 must be list[int], not list[int|str]"),
        ("probe.Box", [{}], "argument 1 must be probe.Box, not dict"),
        ("function", [te.var("n")], "argument 1 must be function, not node"),
    ],
)
def test_wrong_arguments(probe, signature, arguments, message):
    with refused(f"declared({signature}): {message}") as caught:
        probe.declare(signature)(*arguments)
    assert isinstance(caught.value, TypeError)


@pytest.mark.parametrize(
    "signature",
    ["flaot", "int,", "tensor[real]", "int a, int a", "*, int", "int a=b", "int=1, int"],
)
def test_a_wrong_signature(probe, signature):
    with refused(f'cannot make the function "declared": the signature "{signature}" is not valid'):
        probe.declare(signature)


def test_cpp(plus):
    words = plus.words(["one", "two"])
    assert plus.at(words, 1) == "two"
    with pytest.raises(IndexError):
        plus.at(words, 2)
    with refused("thrown in C++"):
        plus.throw_up("thrown in C++")
    with refused("no std::exception"):
        plus.throw_up(None)
