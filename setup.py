"""The C extension, the requirements and the start-up file. The rest is in pyproject.toml."""

import os
import platform
import sys
import sysconfig
from glob import glob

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
        "-fvisibility=hidden",
        "-fplt",
        "-fno-lto",
        "-fasynchronous-unwind-tables",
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


def memray_has_wheels() -> bool:
    """No environment marker tells a free-threaded build or musl. A wheel's tags do, so each has its own answer."""
    if sys.implementation.name != "cpython" or sysconfig.get_config_var("Py_GIL_DISABLED"):
        return False
    if sys.platform == "darwin":
        return True
    return can_build_core() and (platform.machine() == "x86_64" or platform.libc_ver()[0] == "glibc")


requirements = ["pytest>=8", "psutil>=5.9", "nvidia-ml-py>=12", "Jinja2>=3.1", "plotly>=5.18"]
if memray_has_wheels():
    # For --hostmem-trace=all. Versions before 1.19.2 crash beside pytest-cov.
    requirements.append("memray>=1.19.2; python_version < '3.16'")

setup(
    ext_modules=[core] if can_build_core() else [],
    install_requires=requirements,
    cmdclass={"build_py": BuildWithStartupFile},
)
