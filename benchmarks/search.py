"""What the search for a holder costs beside five million objects: a leaking sweep, over the same with no leak."""

from launch import MiB, header, project, row
from overhead import verdict

MOST_SECONDS, MOST_BYTES = 3, 100 * MiB

SWEEP = """
    import gc
    import numpy as np
    gc.disable()
    CROWD = [{{"number": number, "parts": [None]}} for number in range(1_700_000)]
    gc.enable()
    KEPT = []
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p

    @pytest.mark.parametrize("n", range(8))
    def test_it(n):
        value = np.ones(2 * MiB, np.uint8)
        {leak}
"""

# Each with the cause that it must be found to have.
LEAKS = {
    "a list": ("KEPT.append(value)", "live"),
    "a list behind the five million": ("CROWD[-1]['parts'].append(value)", "live"),
    "a cycle": ("ring = [value]; ring.append(ring)", "cycle"),
    "a missing Py_DECREF": ("ctypes.pythonapi.Py_IncRef(ctypes.py_object([value]))", "live"),
    "a missing free()": ("ctypes.memset(libc.malloc(2 * MiB), 1, 2 * MiB)", "native"),
}


def measured(leak):
    with project(SWEEP.format(leak=leak)) as suite:
        launch, run = suite.measure()
    return launch, [each["cause"] for each in run["findings"] if each["kind"] == "growth"]


def main():
    header("All searches of a sweep, beside five million objects", "Held by", "CPU time", "Memory", "")
    clean, _ = measured("pass")
    for name, (leak, cause) in LEAKS.items():
        launch, causes = measured(leak)
        seconds, size = launch.cpu_seconds - clean.cpu_seconds, launch.highest_rss - clean.highest_rss
        is_met = causes == [cause] and seconds <= MOST_SECONDS and size <= MOST_BYTES
        row(name, f"{seconds:+.1f} s", f"{size / MiB:+.0f} MiB", verdict(is_met))


if __name__ == "__main__":
    main()
