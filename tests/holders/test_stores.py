"""The storing line is the right one, or there is none."""

import textwrap

import pytest
import records

from pytest_hostmem._host.ownership import Ownership
from pytest_hostmem._leaks.stores.finder import StoreFinder
from pytest_hostmem._model.stack import Frame

# `made` marks the allocating line, if it is known, and `stored` the answer.
SOURCES = {
    "the test's own and not another's": """
        def test_other(): KEPT.append(1)
        def test_it(): KEPT.append(2)  # stored
    """,
    "only another test's": """
        def test_other(): KEPT.append(1)
        def test_it(): keep(KEPT, make())  # made # stored
    """,
    "the one that reads what was made": """
        def test_it():
            KEPT["name"] = "x"
            out = make()  # made
            KEPT["out"] = out  # stored
    """,
    "the helper that the test calls": """
        def unused(value): KEPT.append(value)
        def keep(value): KEPT.setdefault(1, []).append(value)  # stored
        def test_it(): keep(make())  # made
    """,
    "two that are as likely": """
        def test_it():
            KEPT.append(first())
            KEPT.append(second())
    """,
    "not what ran on import": """
        KEPT["first"] = 1
        def test_it(): out = make()  # made
    """,
    "by an alias": """
        def test_it():
            out = make()  # made
            rows = rows_for("x")
            rows.append({"out": out})  # stored
            assert out.sum()
    """,
    "the call that hands over the function that made it": """
        def render(): return make()  # made
        def test_it():
            future = pool.submit(render)  # stored
            assert future.result()
    """,
    "none where two calls are given it": """
        def test_it():
            out = make()  # made
            first(out)
            second(out)
    """,
}


@pytest.mark.parametrize("name", SOURCES)
def test_among_several_lines(tmp_path, name):
    file = tmp_path / "test_a.py"
    file.write_text(textwrap.dedent(SOURCES[name]))
    marked = {
        word: n for n, line in enumerate(SOURCES[name].split("\n"), 1) for word in line.split(" # ")[1:]
    }
    frames = (
        (Frame(str(file), "render" if "render" in SOURCES[name] else "test_it", marked["made"]),)
        if "made" in marked
        else ()
    )
    holder = records.holder("test_a.KEPT", "[3]")
    finder = StoreFinder(Ownership(str(tmp_path)), lambda: [str(file)])
    place = finder.find(holder, frames, "test_a.py::test_it")
    assert (place and place.line) == marked.get("stored")


def test_another_files_global_is_not_an_attribute_of_the_same_name(tmp_path):
    other = tmp_path / "timing.py"
    other.write_text("rows = []\ndef note(seconds): rows.append(seconds)")
    holder = records.holder("fixture log.rows", "[3]")
    finder = StoreFinder(Ownership(str(tmp_path)), lambda: [str(other)])
    assert finder.find(holder, (), "test_a.py::test_it") is None


@pytest.mark.parametrize(("statement", "line"), [("make()", None), ("swap(make())", 2)])
def test_another_files_variable_counts_only_if_the_test_calls_its_function(tmp_path, statement, line):
    own, other = tmp_path / "test_a.py", tmp_path / "paths.py"
    own.write_text(f"def test_it():\n    rows = {statement}")
    other.write_text("def swap(rows):\n    rows, others = others, rows")
    holder = records.holder("fixture log.rows", "[3]")
    finder = StoreFinder(Ownership(str(tmp_path)), lambda: [str(own), str(other)])
    place = finder.find(holder, (), "test_a.py::test_it")
    assert (place and (place.file, place.line)) == (line and ("paths.py", line))


LEAVING = {
    "in the test": (
        "tmpfs",
        "def test_it(): np.save(path, data)  # here\ndef test_other(): np.save(path, data)",
    ),
    "in a fixture": ("children", "def worker(): Popen(command)  # here\ndef test_it(worker): worker.poll()"),
    "in a constructor": (
        "children",
        "class Server:\n    def __init__(self): self.pool = Pool(2)  # here\ndef test_it(): Server()",
    ),
    "a loader with workers": (
        "children",
        "def test_it():\n    DataLoader(rows)\n    DataLoader(rows, num_workers=2)  # here",
    ),
    "a process before a loader": (
        "children",
        "def serve(): Popen(command)  # here\ndef test_it(): serve(), DataLoader(rows, num_workers=2)",
    ),
    "not a loader without workers": ("children", "def test_it(): DataLoader(rows, num_workers=0)"),
    "not in what the test never calls": (
        "tmpfs",
        "def unused(): np.save(path, data)\ndef test_it(): train()",
    ),
    "not one of two": ("tmpfs", "def test_it():\n    np.save(path, data)\n    log.write(text)"),
}


@pytest.mark.parametrize("name", LEAVING)
def test_the_call_that_leaves_a_file_or_a_child(tmp_path, name):
    (memory, source), file = LEAVING[name], tmp_path / "test_a.py"
    file.write_text(source)
    place = StoreFinder(Ownership(str(tmp_path)), lambda: [str(file)]).leaving(memory, "test_a.py::test_it")
    marked = next((n for n, line in enumerate(source.split("\n"), 1) if line.endswith("# here")), None)
    assert (place and place.line) == marked


def test_a_line_that_only_checks_or_waits_has_stored_nothing(suite):
    library = """
        import queue, threading, numpy
        JOBS, DONE, SEEN = queue.Queue(), [], []

        def work():
            while True:
                DONE.append(numpy.ones(JOBS.get(), "uint8"))
                JOBS.task_done()

        threading.Thread(target=work, daemon=True).start()
    """
    suite.write(library, "site-packages/library.py")
    suite.write("""
        import library
        from library import JOBS
        pytestmark = pytest.mark.parametrize("n", range(6))

        @pytest.fixture
        def results():
            yield (values := {})
            library.SEEN.extend(values.values())

        def test_waits(n):
            JOBS.put(2 * MiB)
            while JOBS.unfinished_tasks:
                time.sleep(0.01)

        def test_checks(n, results):
            results |= {n: (value := np.ones(2 * MiB, np.uint8))}
            assert np.all(value)
            np.testing.assert_equal(value[0], 1)
    """)
    findings = suite.measure(env={"PYTHONPATH": str(suite.path / "site-packages")}).findings("growth")
    lines = [(each["stored_at"] or {}).get("code", "") for each in findings]
    assert len(lines) == 2
    assert not [line for line in lines if "assert" in line or "sleep" in line]
