"""Growth in children that last through a sweep, and what is only their start. One real run serves all."""

import pytest
from harness import Suite, import_extension, with_startup_file

import_extension()

SUITE = """
    import concurrent.futures, multiprocessing, subprocess

    SERVER = "import sys; kept = []\\nfor line in sys.stdin: kept.append(b'x' * int(line)); print(flush=True)"
    pytestmark = pytest.mark.parametrize("n", range(8))

    def start():
        pipe = subprocess.PIPE
        return subprocess.Popen([sys.executable, "-c", SERVER], stdin=pipe, stdout=pipe, env={}, bufsize=0)

    def ask(server, size):
        server.stdin.write(b"%d\\n" % size)
        server.stdout.readline()

    @pytest.fixture(scope="class")
    def servers():
        yield (started := [])
        for each in started:
            each.communicate()

    @pytest.fixture(scope="class")
    def server(servers):
        servers.append(start())
        return servers[0]

    class TestStartedInACase:
        @pytest.mark.hostmem(growth="1 MiB")
        def test_it(self, n, servers):
            if n == 3:
                servers.append(start())
            if servers:
                ask(servers[0], 100 * MiB if n == 3 else 100_000)

    class TestOfAFixtureInItsFirstCase:
        @pytest.mark.hostmem(growth="1 MiB")
        def test_it(self, n, server):
            ask(server, 100 * MiB if n == 0 else 100_000)

    class TestOfAFixtureOnlyOnce:
        @pytest.mark.hostmem(growth="1 MiB")
        def test_it(self, n, server):
            if n == 0:
                ask(server, 100 * MiB)

    class TestSmallSteps:
        @pytest.mark.hostmem(growth="8 KiB")
        def test_it(self, n, server):
            ask(server, 30_000)

    class TestCleanServer:
        @pytest.mark.hostmem(growth="256 KiB")
        def test_it(self, n, server):
            ask(server, 10_000)

    class TestCleanExecutor:
        @pytest.fixture(scope="class")
        def executor(self):
            with concurrent.futures.ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as executor:
                yield executor

        @pytest.mark.hostmem(growth="1 MiB")
        def test_it(self, n, executor):
            list(executor.map(time.sleep, [0.05] * 4))
            executor.submit(exec, f"import builtins; builtins.k{n} = b'x' * 100_000").result()
"""


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    suite = Suite(tmp_path_factory.mktemp("suite"))
    suite.write(SUITE)
    findings = suite.measure(env=with_startup_file(suite.path)).run["findings"]
    return {each["subject"].split("::")[1]: each["message"] for each in findings if each["failed"]}


@pytest.mark.parametrize("name", ["TestStartedInACase", "TestOfAFixtureInItsFirstCase", "TestSmallSteps"])
def test_a_budget_does_not_hold_beside_what_a_child_that_is_not_followed_gained(failures, name):
    assert "not followed" in failures[name]


def test_what_a_fixtures_server_takes_in_the_test_that_sets_it_up_counts(failures):
    assert "100 MiB" in failures["TestOfAFixtureOnlyOnce"]


@pytest.mark.parametrize("name", ["TestCleanServer", "TestCleanExecutor"])
def test_the_start_of_clean_workers_breaks_no_budget(failures, name):
    assert name not in failures
