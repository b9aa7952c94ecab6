"""Every destructor runs once, at the right time, on any thread."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorkiln as kiln
from tests.support.native import python


@pytest.fixture
def census(probe):
    """How many things have been destroyed never, once and repeatedly, since the test began."""
    gc.collect()
    before = probe.census()
    return lambda: tuple(now - then for now, then in zip(probe.census(), before))


CHURN = """
import os, sys, tensorkiln as kiln
kiln.load_library(sys.argv[1])
box, unbox, wrap, census = (
    kiln.get_global_func(f"probe.{name}") for name in ("box", "unbox", "wrap", "census")
)
freed = 0

class Closure:
    def __call__(self, boxed):
        return boxed

    def __del__(self):
        global freed
        freed += 1

def resident_bytes_after(rounds):
    for number in range(rounds):
        assert unbox(wrap(Closure(), "any")(box(number, "probe.Box"))) == number
    # Without the pages of files, which the system drops and fetches again as it likes.
    with open("/proc/self/statm") as file:
        resident, of_files = map(int, file.read().split()[1:3])
    return (resident - of_files) * os.sysconf("SC_PAGE_SIZE")

before = resident_bytes_after(2_000)
print(resident_bytes_after(100_000) - before, freed, *census())
"""


def test_many_objects_and_closures_both_ways(probe):
    """In a new process: the heap that earlier tests leave may grow while this one runs."""
    done = python("-c", CHURN, probe.library.path)
    assert (done.returncode, done.stderr) == (0, "")
    growth, freed, *census = map(int, done.stdout.split())
    assert growth < 2**20  # 10 bytes a round
    assert census == [0, 204_000, 0] and freed == 102_000


def test_a_reference_in_c_keeps_a_value_alive(probe, census):
    array = np.arange(3)
    watch, outer = weakref.ref(array), probe.box([probe.box(array), "text"])
    del array
    assert census() == (2, 0, 0) and probe.unbox(probe.unbox(outer)[0]) is watch()
    del outer
    assert census() == (0, 2, 0) and watch() is None


@pytest.mark.parametrize("view", [np.from_dlpack, np.asarray, kiln.NDArray.numpy, kiln.NDArray])
def test_a_view_keeps_a_tensor_alive(probe, census, view):
    array = view(probe.tensor(None))
    assert census() == (1, 0, 0) and np.asarray(array).tolist() == [1, 2, 3]
    del array
    assert census() == (0, 1, 0)


def test_what_cannot_be_made_is_destroyed(probe, census):
    for make, message in [
        (lambda: probe.box(None, ""), "needs a type key"),
        (lambda: probe.wrap(len, "nonsense"), "no type"),
        (lambda: probe.tensor(None, size=-1), "negative size"),
        (lambda: probe.tensor(None, device=2), "must be KILN_CPU"),
        (lambda: probe.tensor(None, bits=7), "numpy has no type"),
    ]:
        with pytest.raises(kiln.ExtensionError, match=message):
            make()
    gc.collect()
    assert census() == (0, 5, 0)


def test_failed_calls_hold_nothing(probe, census):
    with pytest.raises(ZeroDivisionError):
        probe.call(lambda _: 1 / 0, probe.box(1))
    with pytest.raises(kiln.ExtensionError):
        probe.echo([probe.box(1), {}])
    with pytest.raises(kiln.ExtensionError):
        probe.call(lambda: [probe.box(1), {}])
    gc.collect()
    assert census() == (0, 3, 0)


def test_a_long_chain_is_freed_without_recursion(probe, census):
    chain, box = None, probe.box
    for _ in range(5_000):
        chain = box(chain)
    del chain
    assert census() == (0, 5_000, 0)


def test_python_threads(probe, census):
    shared = probe.wrap(lambda boxed, factor: probe.unbox(boxed) * factor)

    def work(factor):
        for number in range(300):
            with pytest.raises(ValueError, match=f"^{factor} {number}$"):
                probe.fail("ValueError", f"{factor} {number}")
            yield shared(probe.box(number), factor)

    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda factor: list(work(factor)), range(6)))
    assert results == [[number * factor for number in range(300)] for factor in range(6)]
    assert census() == (1, 1_800, 0)


def test_threads_that_c_starts(probe, census):
    assert probe.on_threads(lambda boxed: probe.unbox(boxed) + 1, 500) == [sum(range(501))] * 4
    assert census() == (0, 2_000, 0)


def test_a_process_ends_cleanly_with_everything_still_held(probe, plus):
    script = f"""
import sys, tensorkiln as kiln
kiln.load_library({probe.library.path!r}), kiln.load_library({plus.library.path!r})
box, wrap, keep = map(kiln.get_global_func, ["probe.box", "probe.wrap", "plus.keep"])
alive = box(wrap(lambda: alive))
keep(box("for a static destructor"))
others = [box(box([1, "a"])), wrap(len)]
assert not {{"tensorkiln.te", "llvmlite"}} & set(sys.modules)
"""
    done = python("-c", script)
    assert (done.returncode, done.stderr) == (0, "")
