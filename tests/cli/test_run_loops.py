"""`hostmem run` on a script whose memory piles up: budgets, the limit, Ctrl-C and a kill."""

import re

import pytest

SCRIPT = """
    import os, signal, sys
    import numpy as np
    from pytest_hostmem import steps

    CACHE = {}
    for n in steps(range(int(sys.argv[1]))):
        CACHE[n] = np.ones(1 << 20, np.uint8)
        if n == 60 and sys.argv[2:]:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            os.kill(os.getpid(), getattr(signal, sys.argv[2]))
"""


@pytest.fixture
def suite(suite):
    suite.write(SCRIPT, "train.py")
    return suite


def test_a_global_dict_is_named_and_fails_nothing(suite):
    result = suite.hostmem("run", "train.py", "30")
    assert result.code == 0 and "held by __main__.CACHE[" in result.out and "1 MiB a step" in result.out
    assert re.search(r"stored at train.py:\d+  CACHE\[n\] =", result.out)


def test_a_recurrent_state_is_named_beside_the_output(suite):
    pytest.importorskip("torch")
    script = """
        import torch
        rnn, state = torch.nn.LSTM(64, 64), None
        for _ in range(40):
            out, state = rnn(torch.rand(4, 64, 64), state)
            loss = out.sum()
    """
    out = suite.hostmem("run", "-v", suite.write(script, "rnn.py")).out
    assert "__main__.state[" in out and "__main__.loss" not in out
    assert re.search(r"stored at rnn.py:\d+  out, state =", out)


@pytest.mark.parametrize(
    ("budget", "code"), [("peak=10MiB", 1), ("peak=1GiB", 0), ("step_growth=64KiB", 1), ("retained=1MiB", 1)]
)
def test_budgets(suite, budget, code):
    result = suite.hostmem("run", "--budget", budget, "train.py", "30")
    assert (result.code, f"`{budget.partition('=')[0]}` budget" in result.out) == (code, bool(code)), (
        result.out
    )


def test_the_programs_own_exit_code_wins(suite):
    suite.write("import sys\nKEPT = b'x' * (32 << 20)\nsys.exit(7)", "own.py")
    assert suite.hostmem("run", "--budget", "peak=1MiB", "own.py").code == 7


def test_the_limit_stops_it(suite):
    result = suite.hostmem("run", "--limit", "200MiB", "train.py", "2000")
    assert result.code == 1 and "limit (fails)" in result.out and "held by __main__.CACHE[" in result.out


def test_after_ctrl_c(suite):
    result = suite.hostmem("run", "train.py", "100", "SIGINT")
    assert result.code == 130 and "held by __main__.CACHE[" in result.out


def test_after_a_kill(suite):
    assert suite.hostmem("run", "train.py", "100", "SIGKILL").code == -9
    report = suite.hostmem("report", "-v").out
    assert "piled up in a loop" in report and "held by __main__.CACHE[" in report


@pytest.mark.parametrize(
    ("option", "cause"),
    [("--budget=peek=1GiB", "peak"), ("--budget=growth=1MiB", "step_growth"), ("--limit=200", "a unit")],
)
def test_a_wrong_option_is_refused(suite, option, cause):
    result = suite.hostmem("run", option, "train.py", "1")
    assert result.code == 2 and cause in result.out


def test_a_loop_that_binds_no_variable_is_found(suite):
    suite.write("import numpy as np\nK = []\nwhile len(K) < 40:\n    K.append(np.ones(1 << 17))", "serve.py")
    assert "held by __main__.K[" in suite.hostmem("run", "-v", "serve.py").out


@pytest.mark.parametrize(("size", "own", "code"), [(64, 0, 1), (1, 0, 0), (64, 5, 5)])
def test_a_budget_is_judged_after_os_exit_too(suite, size, own, code):
    suite.write(f"import os\ndata = b'x' * ({size} << 20)\nos._exit({own})", "ends.py")
    result = suite.hostmem("run", "--budget", "peak=32MiB", "ends.py")
    assert result.code == code and "1 test measured" in result.out


@pytest.mark.parametrize("start", ["multiprocessing.get_context('fork').Process", "threading.Thread"])
@pytest.mark.parametrize("ending", ["worker.join()", ""])
def test_the_limit_stops_the_scripts_children_and_threads(suite, start, ending):
    script = f"""
        import multiprocessing, threading, time
        def work():
            kept = []
            for _ in range(150):
                kept.append(b"x" * (4 << 20))
                time.sleep(0.02)
            print("FINISHED")
        worker = {start}(target=work)
        worker.start()
        {ending}
    """
    result = suite.hostmem("run", "--limit", "120MiB", suite.write(script, "spawns.py"))
    assert result.code == 1 and "limit (fails)" in result.out and "FINISHED\n" not in result.out
