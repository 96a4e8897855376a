"""The merge gate of docs/ci.md: its commands, in its order, on a suite with a known leak."""

import os
import re
import shutil
import sys
import textwrap
from pathlib import Path

import pytest
from harness import ROOT

SOURCE = """
    KNOWN, NEW = [], []
    SHAPES = {shapes}

    @pytest.mark.parametrize("n", range(4))
    def test_known_leak(n):
        KNOWN.append(np.ones(2 * MiB, np.uint8))

    @pytest.mark.parametrize("n", range(4))
    def test_new_leak(n):
        NEW.append(np.ones({leak} * MiB, np.uint8))

    @pytest.mark.parametrize("shape", SHAPES)
    def test_shapes(shape):
        data = np.ones(shape, np.float32)
        {more}
"""


@pytest.mark.skipif(not shutil.which("bash"), reason="the page's commands are for a shell")
def test_the_page_leads_to_a_gate(suite):
    page = (ROOT / "docs/ci.md").read_text(encoding="utf-8")
    look, save, switch_on, update = re.findall(r"```sh\n(.*?)```", page, re.DOTALL)
    steps = re.findall(r"^ {8}run: \|?(.*\n(?: {10}.*\n)*)", page, re.MULTILINE)
    _install, test, summarize, comment = map(textwrap.dedent, steps)
    suite.write('#!/bin/sh\necho "$3" > pr; cp "$5" comment.md', "bin/gh").chmod(0o755)
    path = os.pathsep.join([str(suite.path / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]])
    env = {"PATH": path, "PYTEST_ADDOPTS": "-p hostmem", "GITHUB_STEP_SUMMARY": "summary.md", "PR": "7"}

    def shell(script):
        return suite.command("bash", "-ec", script, env=env)

    suite.write(SOURCE.format(shapes=[[4096, 4096], [2048, 2048]], leak=0, more=""))
    result = shell(look + save + switch_on)
    assert result.code == 0 and "1 finding accepted: 1 growth" in result.out
    file = suite.path / "hostmem-baseline.json"
    committed = file.read_text()
    assert shell(test + update).code == 0
    assert file.read_text() == committed

    suite.write(SOURCE.format(shapes=[[2048, 2048]], leak=1, more="wide = data.astype(np.float64)"))
    assert shell(test).counts == {"passed": 8, "failed": 2}
    # From the journal: one test, and a sweep for two reasons.
    assert "(3 failing)" in shell("hostmem report").out
    assert shell(summarize + comment).code == 0
    posted = (suite.path / "comment.md").read_text(encoding="utf-8")
    assert "data.astype(np.float64)" in posted and "test_it.NEW" in posted and "test_it.KNOWN[" not in posted

    assert shell(update + test).code == 0
