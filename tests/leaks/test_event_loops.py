"""Loops whose turns are asyncio's tasks."""

import pytest
from harness import Suite

SOURCE = """
    import asyncio, functools

    def runs(coroutine):
        return functools.wraps(coroutine)(lambda: asyncio.run(coroutine()) and None)

    async def fetch(delay=0):
        await asyncio.sleep(delay)
        return np.ones(2 * MiB, np.uint8)

    async def wait_with(value):
        await asyncio.sleep(1000)

    TASKS = set()

    @runs
    async def test_clean_gather():
        await asyncio.gather(*(fetch(n / 1000) for n in range(40)))

    @runs
    async def test_clean_task_group():
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(fetch()) for _ in range(40)]

    @runs
    async def test_clean_results_of_a_waiting_coroutine():
        results = []
        for _ in range(40):
            results.append(await asyncio.create_task(fetch()))

    @runs
    async def test_views():
        results = []
        for _ in range(40):
            results.append((await asyncio.create_task(fetch()))[:4])

    @runs
    async def test_pending():
        for _ in range(40):
            asyncio.create_task(wait_with(await fetch()))

    @runs
    async def test_timers():
        for _ in range(40):
            asyncio.get_running_loop().call_later(1000, print, await fetch())

    @runs
    async def test_finished():
        for _ in range(40):
            TASKS.add(task := asyncio.create_task(fetch()))
            await task
"""

CURES = {
    "views": "not a view",
    "pending": "A pending task",
    "timers": "cancel() its handle",
    "finished": "Stop adding to test_it.TASKS",
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    suite = Suite(tmp_path_factory.mktemp("event_loops"))
    suite.write(SOURCE)
    return suite.measure()


@pytest.mark.parametrize("name", CURES)
def test_what_tasks_and_timers_keep_is_found(run, name):
    (finding,) = run.findings("accumulation", subject=f"test_it.py::test_{name}")
    assert CURES[name] in finding["remedy"]


def test_results_that_are_awaited_or_collected_whole_are_no_finding(run):
    assert {each["outcome"] for each in run.tests} == {"passed"}, run.out
    assert [each["nodeid"] for each in run.tests if "clean" in each["nodeid"] and each["accumulations"]] == []
