"""Builds extension libraries for the tests."""

import subprocess
import sys

import tensorkiln as kiln

_COMPILERS = {".c": ["cc", "-std=c99"], ".cpp": ["c++", "-std=c++11"]}
_STRICT = ["-Wall", "-Wextra", "-Wno-unused-parameter", "-pedantic", "-Werror"]


def build(source, library, include=None):
    """With no library to link against, as the header promises."""
    options = [*_STRICT, "-shared", "-fPIC", "-pthread", f"-I{include or kiln.include_dir()}"]
    subprocess.run([*_COMPILERS[source.suffix], *options, source, "-o", library], check=True)
    return library


def extension(folder, name, init="", code="", include=None):
    """`lib<name>.so`, from the statements of its init and the code before that."""
    source = folder / f"{name}.c"
    source.write_text(
        f"#include <tensorkiln.h>\n{code}\n"
        f"static KilnValue init(void) {{ {init} return kiln_none(); }}\n"
        f'KILN_EXTENSION("{name}", init)\n'
    )
    return build(source, folder / f"lib{name}.so", include)


def body(name, statements):
    parameters = "void *data, const KilnValue *args, size_t count"
    return f"static KilnValue {name}({parameters}) {{ {statements} }}\n"


def python(*arguments, **options):
    """A new process, which has loaded no extension."""
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)
