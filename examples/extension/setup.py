"""Builds libkiln_ext.so. It needs tensorkiln's header, and nothing to link against."""

import os
import subprocess
import sys
from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


def include_dir():
    try:
        import tensorkiln

        return tensorkiln.include_dir()
    except ImportError:
        pass
    # pip isolates a build through environment variables, which -E ignores.
    script = "import tensorkiln; print(tensorkiln.include_dir())"
    done = subprocess.run([sys.executable, "-E", "-c", script], capture_output=True, text=True)
    if done.returncode:
        sys.exit("kiln_ext needs tensorkiln's header: install tensorkiln, then build again")
    return done.stdout.strip()


class BuildLibrary(build_ext):
    """A plain shared library, where setuptools would make a Python module."""

    def get_ext_filename(self, name):
        return os.path.join(*name.split(".")) + ".so"

    def build_extension(self, extension):
        extension.include_dirs.append(include_dir())
        super().build_extension(extension)


library = Extension(
    "kiln_ext.libkiln_ext",
    sorted(glob("csrc/*.c")),
    depends=["csrc/kiln_ext.h"],
    extra_compile_args=["-std=c99", "-fvisibility=hidden"],
)
setup(ext_modules=[library], cmdclass={"build_ext": BuildLibrary})
