"""What the tests on a real GPU share."""

import importlib.util
import subprocess

import pytest
from harness import MiB


def _has_gpu():
    try:
        return "GPU 0" in subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
    except OSError:
        return False


needs_gpu = pytest.mark.skipif(not _has_gpu(), reason="needs an NVIDIA GPU")


def needs(*packages):
    missing = [name for name in packages if importlib.util.find_spec(name) is None]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


def gpu_mib(size):
    return pytest.approx(size * MiB, rel=0.02, abs=4 * MiB)


def calls(test, kind, **fields):
    wanted = {"kind": kind, **fields}
    return [line for line in test["device"]["calls"] if all(line[key] == wanted[key] for key in wanted)]


def summary(lines):
    """Each line's number, count and bytes."""
    return sorted((line["site"] and line["site"]["line"], line["count"], line["bytes"]) for line in lines)


def retained(test):
    return test["device"]["gpu_retained"] if test["device"] else 0


def run(suite, *args, **options):
    """Keeps the output beside the test's files, for whoever looks into a failure."""
    # Many of these tests take CUPTI away on purpose, and check that the test itself still passes.
    result = suite.measure("-o", "hostmem_unmeasured=warn", *args, **options)
    (suite.path / "output.txt").write_text(result.out)
    return result
