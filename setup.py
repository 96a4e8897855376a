"""The C extension, the description and the start-up file. The rest is in pyproject.toml."""

import os
import platform
import re
import sys
from glob import glob
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_py import build_py

core = Extension(
    "pytest_hostmem._native._core",
    sources=sorted(glob("pytest_hostmem/_native/**/*.c", recursive=True)),
    depends=sorted(glob("pytest_hostmem/_native/**/*.h", recursive=True)),
    define_macros=[("_GNU_SOURCE", "1")],
    # The hooks reach the real functions through our own linkage table, which must be bound from the start.
    extra_compile_args=[
        "-std=gnu11",
        "-O2",  # any CFLAGS in the environment replace Python's own, and with them its optimisation
        "-fvisibility=hidden",
        "-fplt",
        "-fno-lto",
        "-fasynchronous-unwind-tables",
        "-fexceptions",  # those of C++ pass through the wrappers of allocators
    ],
    extra_link_args=["-Wl,-z,now", "-Wl,-z,nodelete"],
    libraries=["dl", "pthread"],
    optional=True,  # without a compiler the package still installs
)


class BuildWithStartupFile(build_py):
    """Python runs a .pth file only from the top of site-packages, where no package's data goes."""

    def run(self) -> None:
        super().run()
        top = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        self.mkpath(top)
        self.copy_file("pytest_hostmem.pth", os.path.join(top, "pytest_hostmem.pth"))


def can_build_core() -> bool:
    return sys.platform == "linux" and sys.maxsize > 2**32 and platform.machine() in ("x86_64", "aarch64")


def description() -> str:
    """On a package index a relative link leads nowhere. Such pictures are left out, and such links become text."""
    readme = Path("README.md").read_text(encoding="utf-8")
    readme = re.sub(r"!\[[^]]*\]\((?!https://)[^)]*\)\n*", "", readme)
    return re.sub(r"(?<![\w)\]])\[([^][]*)\]\((?!https://)([^)#]+)[^)]*\)", r"\1 (`\2`)", readme)


setup(
    ext_modules=[core] if can_build_core() else [],
    long_description=description(),
    long_description_content_type="text/markdown",
    cmdclass={"build_py": BuildWithStartupFile},
)
