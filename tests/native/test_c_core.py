"""The C core inside an ordinary program: plain, under sanitizers, with other allocators, and for aarch64."""

import functools
import glob
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness import ROOT, needs_tool

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the core is for Linux")

HERE = Path(__file__).parent
NATIVE = ROOT / "pytest_hostmem" / "_native"
CORE = """buffer map locks blocks cohorts residency stacks native_frames ledger windows upkeep origin tracker
    last_words status interpose hooks sampler poller pool_blocks reuse library loader following piles
    devices shared_files"""
SCENARIOS = """tables family small_blocks mappings neighbouring_mappings replaced_mappings older_blocks
    reused_blocks pages_dropped_beside_a_reader failures no_address_space threads cancellation forks libraries
    callers_of_the_loader own_allocator beside_a_listing signals bounded"""

BUILDS = {
    "plain": ["cc"],
    "fixed address": ["cc"],  # as Debian's Python is
    "no linkage table": ["cc", "-fno-plt"],  # as conda's is
    "address": ["cc", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"],
    "thread": ["cc", "-fsanitize=thread"],
    "aarch64": ["aarch64-linux-gnu-gcc"],
}
VARIANTS = {**{name: name for name in BUILDS}, "jemalloc": "plain", "tcmalloc_minimal": "plain"}

# What the tool itself changes, with or without the tracker.
NOT_UNDER = {
    "address": {
        "callers_of_the_loader": "its dlopen loses the caller",
        "own_allocator": "it refuses RTLD_DEEPBIND",
        "forks": "its malloc is not safe across a fork",
    },
    "thread": {
        "callers_of_the_loader": "its dlopen loses the caller",
        "own_allocator": "it refuses RTLD_DEEPBIND",
        "forks": "its malloc is not safe across a fork",
    },
}


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    @functools.cache
    def built(name):
        folder = tmp_path_factory.mktemp("core")
        (folder / "private").mkdir()
        common = [
            *BUILDS[name],
            "-std=gnu11",
            "-D_GNU_SOURCE",
            "-g",
            "-Wall",
            "-Wextra",
            "-Werror",
            f"-I{NATIVE}",
        ]
        sources = [
            *(NATIVE / f"{each}.c" for each in CORE.split()),
            *(HERE / f"{n}.c" for n in ("no_python", "controls", "tables")),
        ]
        core = ["-O2", "-fvisibility=hidden", "-fplt", "-Wl,-z,now"]
        user = ["-O0", "-fno-builtin"]
        fixed = ["-fno-pie", "-no-pie"] * (name == "fixed address")
        for command in (
            [*core, "-shared", "-fPIC", *sources, "-o", "libcore.so"],
            [*user, "-shared", "-fPIC", HERE / "loaded.c", "-Wl,-rpath,$ORIGIN/private", "-o", "loaded.so"],
            [*user, "-shared", "-fPIC", HERE / "loaded.c", "-o", "private/hidden.so"],
            [*user, "-shared", "-fPIC", HERE / "own_allocator.c", "-Wl,-z,lazy", "-o", "own_allocator.so"],
            [*user, *fixed, HERE / "program.c", "-L.", "-lcore", "-Wl,-rpath,$ORIGIN", "-o", "program"],
        ):
            subprocess.run([*common, *command, "-ldl", "-lpthread"], cwd=folder, check=True)
        return folder

    return built


@pytest.mark.parametrize("scenario", SCENARIOS.split())
@pytest.mark.parametrize("variant", VARIANTS)
def test_scenario(build, variant, scenario, tmp_path):
    if reason := NOT_UNDER.get(variant, {}).get(scenario):
        pytest.skip(reason)
    needs_tool(shutil.which(BUILDS[VARIANTS[variant]][0]), "a C compiler")
    options = "allocator_may_return_null=1:detect_leaks=0:halt_on_error=1"
    options += f":log_path={tmp_path}/report"  # the poller has no standard error
    environment, launcher = {**os.environ, "ASAN_OPTIONS": options, "TSAN_OPTIONS": options}, []
    if variant == "aarch64" and platform.machine() != "aarch64":
        needs_tool(shutil.which("qemu-aarch64"), "qemu-user")
        environment["IS_EMULATED"], launcher = "1", ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]
    # Older sanitizers cannot cope with newer kernels' random addresses.
    elif variant in ("address", "thread"):
        launcher = ["setarch", platform.machine(), "--addr-no-randomize"]
    elif variant not in BUILDS:
        (environment["LD_PRELOAD"], *_) = needs_tool(glob.glob(f"/usr/lib/*/lib{variant}.so.[0-9]"), variant)
    done = subprocess.run(
        [*launcher, "./program", scenario],
        cwd=build(VARIANTS[variant]),
        env=environment,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr + "".join(report.read_text() for report in tmp_path.iterdir())
