"""A child that is followed behaves as it does without the plugin."""

import pytest
from harness import MiB, import_extension, mib, with_startup_file

import_extension()

LOOK_AROUND = """
    import os, signal, sys

    def report():
        data = [bytearray(b"x") * (8 << 20) for _ in range(4)]
        del data
        print("seen:", sorted(set(os.listdir("/proc/self/fd")) - OLDER), len(os.listdir("/proc/self/task")))
        print("seen:", [number for number in signal.valid_signals() if callable(signal.getsignal(number))])
        print("seen:", signal.pthread_sigmask(signal.SIG_BLOCK, ()), sys.gettrace(), sys.getprofile(), flush=True)

    OLDER = set()
    if __name__ == "__main__":
        report()
        print("seen:", sorted(set(sys.modules) - {"atexit"}), sys.path, sys.argv)
        sys.exit(7)
"""


def test_its_output_descriptors_threads_signals_and_modules(suite):
    suite.write(LOOK_AROUND, "child.py")
    suite.write("""
        import subprocess, child

        def test_new_interpreter():
            done = subprocess.run([sys.executable, "child.py"], capture_output=True, text=True)
            print(f"\\n{done.stdout}seen:", done.returncode, repr(done.stderr))

        def test_fork():
            print(flush=True)
            child.OLDER = set(os.listdir("/proc/self/fd"))
            if (pid := os.fork()) == 0:
                child.report()
                os._exit(7)
            print("seen:", os.waitpid(pid, 0)[1])
    """)
    env = with_startup_file(suite.path)
    plain, measured = suite.pytest("-s", env=env), suite.measure("-s", "--hostmem-limit=4GiB", env=env)
    seen = [
        [line for line in each.out.splitlines() if line.startswith("seen:")] for each in (plain, measured)
    ]
    assert (len(seen[0]), seen[1]) == (9, seen[0])
    assert [test["child_processes"][0]["peak"] for test in measured.tests] == [mib(32)] * 2


def test_children_of_all_sorts(suite):
    suite.write("import numpy\ndef test_it(): numpy.ones(48 << 20, 'u1')", "inner/test_inner.py")
    suite.write("""
        import json, shutil, subprocess
        from unittest import mock

        WORK = "data = bytearray(b'x') * (32 << 20); del data; print('done')"
        PILE = "kept = [bytearray(1 << 20) for _ in range(40)]"

        def python(*arguments, **options):
            done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
            assert (done.returncode, done.stderr) == (0, ""), done.stdout
            return done.stdout

        @pytest.mark.parametrize("options", [[], ["--hostmem-json=inner.json"]], ids=["plain", "measured"])
        def test_nested(options):
            assert "1 passed in" in python("-m", "pytest", "-p", "hostmem", "-Werror", *options, cwd="inner")
            if options:
                with open("inner/inner.json") as saved:
                    (test,) = json.load(saved)["tests"]
                assert (test["attribution"], test["sites"][0]["bytes"] // MiB) == ("tracker", 48)

        def test_without_an_environment():
            assert python("-c", WORK, env={}) == python("-I", "-c", WORK) == "done\\n"

        def test_may_write_no_file():
            limit = "import resource as r, signal as s; s.signal(s.SIGXFSZ, s.SIG_DFL)\\n"
            limit += "r.setrlimit(r.RLIMIT_FSIZE, (0, 0))"
            assert python("-c", f"{limit}; {WORK}") == "done\\n"

        def test_code_between_fork_and_exec():
            assert python("-c", WORK, preexec_fn=lambda: bytearray(b"x") * (8 << 20)) == "done\\n"

        def test_a_file_named_like_a_standard_module(tmp_path):
            (tmp_path / "token.py").write_text("print('imported')")
            (tmp_path / "script.py").write_text(PILE)
            assert python(tmp_path / "script.py") == ""

        def test_measures_itself(tmp_path):
            source = f"import tracemalloc as t; t.start(); {PILE}; print(t.get_traced_memory()[1] >> 20)"
            (tmp_path / "script.py").write_text(source)
            assert python(tmp_path / "script.py") == "40\\n"

        def test_inherits_mocks():
            with mock.patch("os.listdir") as first, mock.patch("os.replace") as second:
                if (pid := os.fork()) == 0:
                    kept = [bytearray(MiB) for _ in range(40)]
                    os._exit(first.call_count + second.call_count)
            assert os.waitpid(pid, 0)[1] == 0

        def test_never_ends():
            global LEFT
            LEFT = subprocess.Popen([sys.executable, "-c", f"{WORK}; import sys; sys.stdin.read()"], stdin=-1)

        def test_our_folder_is_gone():
            shutil.rmtree(os.environ["PYTEST_HOSTMEM_CHILDREN"].partition(":")[2])
            assert python("-c", WORK) == "done\\n"
    """)
    result = suite.measure("test_it.py", env=with_startup_file(suite.path))
    assert (result.counts, result.run["warnings"]) == ({"passed": 10}, []), result.out
    assert result.test("[plain]")["child_sites"][0]["file"] == "inner/test_inner.py"


def test_a_child_that_lives_between_two_polls_is_recorded(suite):
    suite.write("""
        @pytest.mark.parametrize("n", range(60))
        def test_it(n):
            if (pid := os.fork()) == 0:
                bytes([n]) * (2 * MiB)
                os._exit(0)
            os.waitpid(pid, 0)
    """)
    assert min(test["children_peak"] for test in suite.measure().tests) >= 2 * MiB


@pytest.mark.parametrize(
    "options", [("-p", "xdist", "-n1"), ("-p", "pytest_forked", "--forked")], ids=["xdist", "forked"]
)
def test_where_the_test_runs_in_another_process(suite, options):
    suite.write("""
        @pytest.mark.parametrize("size", [48, 24])
        def test_it(size):
            if (pid := os.fork()) == 0:
                np.ones(size * MiB, "u1")
                os._exit(0)
            os.waitpid(pid, 0)
    """)
    tests = suite.measure(*options).tests
    assert [[child["peak"] for child in test["child_processes"]] for test in tests] == [[mib(48)], [mib(24)]]
