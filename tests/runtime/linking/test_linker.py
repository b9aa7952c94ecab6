"""Objects to an image, for each system, and objects that cannot be linked."""

import ctypes
import dataclasses
import functools
import random
import struct

import pytest

from tensorkiln.codegen.llvm import native
from tensorkiln.runtime.image import IMPORT_BYTES, Unlinked
from tensorkiln.runtime.linking.linker import link_image
from tensorkiln.runtime.linking.relocations import RELOCATIONS
from tensorkiln.runtime.os import host
from tensorkiln.runtime.os.current import system
from tensorkiln.runtime.os.loader import Library
from tensorkiln.runtime.os.systems import HOST, LINUX
from tensorkiln.target.machines import baseline

WINDOWS, MACOS = "x86_64-pc-windows-elf", "arm64-apple-macosx11.0-elf"
TRIPLES = {
    "x86_64-unknown-linux-gnu": "x86_64",
    "aarch64-unknown-linux-gnu": "aarch64",
    WINDOWS: "x86_64",
    MACOS: "aarch64",
}
NATIVE = baseline(HOST, host.architecture()).triple

# A constant of each size, a jump table, a tail call, an import, and another object's function,
# whose address is also taken.
MAIN = """
@tiny = hidden constant i8 3
@short = hidden constant i16 20
@word = hidden constant i32 100
@long = hidden constant i64 4000
@vector = hidden constant <2 x i64> <i64 50000, i64 600000>
declare i64 @twice(i64)
declare i64 @llabs(i64)
declare i64 @apply(ptr, i64)

define i64 @main(i64 %x) {
  switch i64 %x, label %other [i64 0, label %a  i64 1, label %b  i64 2, label %c  i64 3, label %d
                               i64 4, label %e  i64 5, label %f]
a:
  %a.0 = load volatile i8, ptr @tiny
  %a.1 = zext i8 %a.0 to i64
  ret i64 %a.1
b:
  %b.0 = load volatile i16, ptr @short
  %b.1 = zext i16 %b.0 to i64
  ret i64 %b.1
c:
  %c.0 = load volatile i32, ptr @word
  %c.1 = zext i32 %c.0 to i64
  ret i64 %c.1
d:
  %d.0 = load volatile i64, ptr @long
  ret i64 %d.0
e:
  %e.0 = load volatile <2 x i64>, ptr @vector
  %e.1 = call i64 @llvm.vector.reduce.add(<2 x i64> %e.0)
  ret i64 %e.1
f:
  %f.0 = tail call i64 @apply(ptr @twice, i64 21)
  ret i64 %f.0
other:
  %size = call i64 @llabs(i64 %x) nobuiltin
  %result = call i64 @twice(i64 %size)
  ret i64 %result
}"""
HELPERS = """
define i64 @twice(i64 %x) {
  %y = add i64 %x, %x
  ret i64 %y
}

define i64 @apply(ptr %function, i64 %x) {
  %y = call i64 %function(i64 %x)
  ret i64 %y
}"""
ANSWERS = {0: 3, 1: 20, 2: 100, 3: 4000, 4: 650000, 5: 42, -8: 16}
Function = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)


@functools.cache
def compiled(source, triple=NATIVE):
    target = dataclasses.replace(baseline(LINUX, TRIPLES[triple]), triple=triple)
    return native.object_code(f'target triple = "{triple}"\n{source}', target)


def answers(objects):
    library = Library(link_image(objects, ["main"]), ["main"])
    return {x: Function(library.address("main"))(x) for x in ANSWERS}


@pytest.mark.parametrize("padding", [0, 4032, 2**21])
def test_linked_code_runs_wherever_its_parts_lie(padding):
    filler = compiled(f"@filler = constant [{padding} x i8] zeroinitializer")
    assert answers([compiled(HELPERS), filler, compiled(MAIN)]) == ANSWERS
    assert answers([compiled(MAIN), filler, compiled(HELPERS)]) == ANSWERS


@pytest.mark.parametrize("triple", TRIPLES)
def test_the_objects_of_each_system_link(triple):
    image = link_image([compiled(MAIN, triple), compiled(HELPERS, triple)], ["twice", "main"])
    assert (image.architecture, image.imports) == (TRIPLES[triple], ("llabs",))
    assert image.size == len(image.content) + IMPORT_BYTES
    assert dict(image.exports)["main"] == 0 < dict(image.exports)["twice"]


@pytest.mark.skipif(host.architecture() != "aarch64", reason="runs AArch64 code")
def test_code_for_macos_runs_where_its_convention_agrees_with_ours():
    assert answers([compiled(MAIN, MACOS), compiled(HELPERS, MACOS)]) == ANSWERS


@pytest.mark.skipif(NATIVE != "x86_64-unknown-linux-gnu", reason="calls x86-64 code from Linux")
def test_code_for_windows_takes_its_arguments_and_probes_its_stack():
    large = """
    define i64 @difference(i64 %a, i64 %b) {
      %frame = alloca [9000 x i64]
      %place = getelementptr i64, ptr %frame, i64 %b
      store volatile i64 %a, ptr %place
      %kept = load volatile i64, ptr %place
      %result = sub i64 %kept, %b
      ret i64 %result
    }"""
    caller = """
    declare win64cc i64 @difference(i64, i64)
    define i64 @main(i64 %x) {
      %y = call win64cc i64 @difference(i64 %x, i64 8)
      ret i64 %y
    }"""
    image = link_image([compiled(caller), compiled(large, WINDOWS)], ["main"])
    assert image.imports == ("__chkstk",)
    only_returns = system.map_code(b"\xc3")
    library = Library(image, ["main"], {"__chkstk": only_returns.address})
    assert Function(library.address("main"))(50) == 42


@pytest.mark.parametrize(("place", "is_adrp"), [(4084, True), (4088, False), (4092, False)])
def test_no_adrp_is_left_where_a_cortex_a53_misreads_it(place, is_adrp):
    image, target = bytearray(4096), 3 * 4096 + 5
    struct.pack_into("<I", image, place, 0x90000007)  # adrp x7
    RELOCATIONS["aarch64"][275](image, place, target)
    [word] = struct.unpack_from("<I", image, place)
    distance = (word >> 5 & 0x7FFFF) << 2 | word >> 29 & 3
    assert word & 0x9F00001F == (0x90000007 if is_adrp else 0x10000007)
    assert (distance * 4096 if is_adrp else place + distance) == 3 * 4096


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ([HELPERS], "no object defines 'main'"),
        ([MAIN, HELPERS, HELPERS], "defined twice"),
        ([MAIN, "@count = global i64 0"], "has variables"),
        ([MAIN, "declare void @f()\n@table = constant ptr @f"], "addresses"),
        ([MAIN], "'twice' is undefined, and an import can only be called"),
        ([MAIN, "@far = constant i8 1, align 8192"], "cannot be aligned"),
        ([], "one architecture"),
    ],
)
def test_what_cannot_be_an_image_is_refused(sources, message):
    with pytest.raises(ValueError, match=message):
        link_image(list(map(compiled, sources)), ["main"])


def test_objects_of_two_architectures_are_refused():
    with pytest.raises(ValueError, match="one architecture"):
        link_image([compiled(MAIN, WINDOWS), compiled(HELPERS, MACOS)], ["main"])


@pytest.mark.parametrize("triple", [WINDOWS, MACOS])
def test_a_damaged_object_is_refused_or_gives_an_image_of_its_own_size(triple):
    whole, helpers, choose = compiled(MAIN, triple), compiled(HELPERS, triple), random.Random(0)
    refused = 0
    for _ in range(1000):
        damaged = bytearray(whole)
        for _ in range(choose.randrange(1, 4)):
            damaged[choose.randrange(len(whole))] = choose.choice([0, 1, 127, 255])
        try:
            image = link_image([bytes(damaged), helpers], ["main"])
        except ValueError:
            refused += 1
        else:
            assert image.size <= Unlinked((whole, helpers)).size + 4096
    assert refused > 100
    for length in range(0, len(whole), 7):
        with pytest.raises(ValueError, match="object"):
            link_image([whole[:length], helpers], ["main"])
