"""Libraries and packages: what is refused, and what a failure leaves behind."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import tensorkiln as kiln
from tensorkiln.runtime import extensions
from tests.support.native import body, build, extension, python

ONE = body("one", "return kiln_int(1);")


def assert_refused(path, text):
    with pytest.raises(kiln.ExtensionError, match=re.escape(text)) as caught:
        kiln.load_library(path)
    assert f'cannot load the extension "{path}"' in str(caught.value)


def test_files_that_are_no_library(probe, tmp_path):
    content = Path(probe.library.path).read_bytes()
    assert_refused(tmp_path / "absent.so", "No such file or directory; check the path")
    assert_refused(tmp_path, "it is not a file")
    for damaged, text in [
        (b"", "not a 64-bit shared library"),
        (b"int main;" * 99, "not a 64-bit shared library"),
        (content[: len(content) // 2], "it is truncated"),
        (content[:18] + b"\xf3\0" + content[20:], "build it for this machine"),
    ]:
        (tmp_path / "bad.so").write_bytes(damaged)
        assert_refused(tmp_path / "bad.so", text)
    with pytest.raises(kiln.ExtensionError, match="takes a path"):
        kiln.load_library(None)


def test_no_entry_point_and_then_one(tmp_path):
    (tmp_path / "plain.c").write_text("int plain(void) { return 1; }\n")
    assert_refused(build(tmp_path / "plain.c", tmp_path / "libplain.so"), "no entry point")
    assert extensions.find_function("plain") is None
    assert kiln.load_library(extension(tmp_path, "plain")).name == "plain"


def test_another_abi_version(tmp_path):
    header = Path(kiln.include_dir(), "tensorkiln.h").read_text()
    (tmp_path / "tensorkiln.h").write_text(header.replace("ABI_VERSION 1", "ABI_VERSION 2"))
    library = extension(tmp_path, "future", "abort();", include=tmp_path)
    assert_refused(library, "built for ABI version 2, but this tensorkiln has version 1")


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        ('return kiln_error("OSError", "no licence");', "OSError: no licence"),
        ('kiln_define("half.first", "", one);', '"half.first" is already registered'),
        ('kiln_define("probe.echo", "", one);', "by the extension probe (libprobe.so)"),
        ('kiln_define("half.typo", "nit", one);', 'there is no type "nit"'),
        ('kiln_register_op("", "Add", kiln_get_global("half.first"));', "standard domain"),
    ],
)
def test_a_library_that_fails_halfway_registers_nothing(probe, tmp_path, failure, message):
    init = f"""
        kiln_define("half.first", "", one);
        kiln_register_op("half", "Op", kiln_get_global("half.first"));
        {failure}
        kiln_define("half.last", "", one);"""
    code = ONE + "KILN_EXPORT int half_symbol(void) { return 1; }"
    library = extension(tmp_path, "half", init, code)
    assert_refused(library, message)
    assert_refused(library, message)
    assert not [name for name in extensions.names(extensions.FUNCTION) if name.startswith("half.")]
    assert extensions.find_operator("half", "Op") is extensions.find_function("half_symbol") is None
    assert probe.echo(5) == 5


def test_loading_again_changes_nothing(tmp_path, monkeypatch):
    path = extension(tmp_path, "again", 'kiln_define("again.one", "", one);', ONE)
    (tmp_path / "link.so").symlink_to(path)
    monkeypatch.chdir(tmp_path)
    with ThreadPoolExecutor(4) as pool:
        loaded = list(pool.map(kiln.load_library, [path, "libagain.so", "link.so", str(path)]))
    assert all(library is loaded[0] for library in loaded)
    assert kiln.get_global_func("again.one")() == 1
    assert_refused(extension(tmp_path, "again"), "has changed since this process loaded it")


def test_symbols_are_visible_to_later_libraries(tmp_path):
    base = extension(tmp_path, "base", code="KILN_EXPORT int base_answer(void) { return 42; }")
    code = "int base_answer(void);" + body("ask", "return kiln_int(base_answer());")
    later = extension(tmp_path, "later", 'kiln_define("later.ask", "", ask);', code)
    assert_refused(later, "undefined symbol: base_answer; load the library that has it first")
    kiln.load_library(base)
    kiln.load_library(later)
    assert kiln.get_global_func("later.ask")() == 42
    assert extensions.find_function("base_answer").library == "base (libbase.so)"


def test_which_function_generated_code_gets(probe, tmp_path):
    assert extensions.find_function("cbrtf").library.startswith("libm.so")
    assert extensions.find_function("free").library.startswith("libc.so")
    assert extensions.find_function("stdout") is None
    for name in ("left", "right"):
        kiln.load_library(extension(tmp_path, name, code="KILN_EXPORT void disputed(void) {}"))
    with pytest.raises(kiln.ExtensionError, match=r"both left \(libleft.so\) and right"):
        extensions.find_function("disputed")


def test_packages_are_imported_on_a_miss_and_a_broken_one_hides_no_other(tmp_path):
    (tmp_path / "good.py").write_text("import tensorkiln as k; k.register_func('good.f', abs)")
    (tmp_path / "broken.py").write_text("raise OSError('no driver')")
    (info := tmp_path / "both-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: both\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[tensorkiln.extensions]\nbroken=broken\ngood=good\n")
    script = """
import sys, tensorkiln as kiln
kiln.register_func("own.f", len)
assert kiln.get_global_func("own.f") is len and "good" not in sys.modules
print(kiln.get_global_func("good.f")(-2))
"""
    done = python("-c", script, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert done.stdout == "2\n"
    assert 'extension package "broken" cannot be imported: no driver' in done.stderr
