"""What has not ended: threads, generators, tasks and exceptions."""

from cures import Cures

SOURCE = """
    import contextlib
    from concurrent.futures import ThreadPoolExecutor

    def produce(ready, stop):
        batch = block()
        ready.set()
        stop.wait()

    def test_thread(n):
        ready, stop = threading.Event(), threading.Event()
        thread = threading.Thread(target=produce, args=(ready, stop), daemon=True)
        thread.start()  # thread
        ready.wait()
        if CURED: stop.set(), thread.join()

    def serve(jobs):
        done = []
        while True:
            job = jobs.get() * block()
            done.append(job)  # lasting_thread
            if CURED: done.clear()
            jobs.task_done()

    @pytest.fixture(scope="module")
    def jobs():
        jobs = queue.Queue()
        threading.Thread(target=serve, args=(jobs,), daemon=True).start()
        return jobs

    def test_lasting_thread(n, jobs):
        jobs.put(n)
        jobs.join()

    def work(jobs):
        while True:
            jobs.get()
            result = block()  # idle_thread
            if CURED: del result
            jobs.task_done()

    @pytest.fixture(scope="module")
    def workers():
        inboxes = [queue.Queue() for _ in range(5)]
        for inbox in inboxes:
            threading.Thread(target=work, args=(inbox,), daemon=True).start()
        return inboxes

    def test_idle_thread(n, workers):
        workers[n].put(n)
        workers[n].join()

    def batches():
        data = block()
        yield 1

    STREAMS = []

    def test_generator(n):
        stream = batches()
        next(stream)
        STREAMS.append(stream)  # generator
        if CURED: STREAMS.pop().close()  # close() alone leaves them in early releases of 3.12

    async def poll():
        data = block()
        await asyncio.sleep(3600)

    @pytest.fixture(scope="module")
    def loop():
        return asyncio.new_event_loop()

    def test_task(n, loop):
        task = loop.create_task(poll())  # task
        loop.run_until_complete(asyncio.sleep(0))
        if CURED:
            task.cancel()
            loop.run_until_complete(asyncio.wait([task]))
            del task
            gc.collect()  # Python 3.13 leaves the CancelledError in a cycle

    ERRORS = []

    def fail():
        data = block()
        raise KeyError

    def test_traceback(n):
        try:
            fail()
        except KeyError as error:
            ERRORS.append(str(error) if CURED else error)  # traceback

    MISSING = KeyError()

    def test_lasting_exception(n):
        def get(record):
            if CURED: raise KeyError()
            raise MISSING  # lasting_exception
        with pytest.raises(KeyError):
            get(block())

    EXPECTED = [pytest.raises(KeyError) for _ in range(5)]  # raises

    def test_raises(n):
        with pytest.raises(KeyError) if CURED else EXPECTED[n]:
            fail()

    @pytest.mark.parametrize("expectations", [[pytest.raises(KeyError) for _ in range(5)]])
    def test_raises_parameter(n, expectations):
        if CURED: return test_raises(n)
        with expectations[n]:  # raises_parameter
            fail()

    def test_timer(n, loop):
        handle = loop.call_later(3600, print, block())  # timer
        if CURED: handle.cancel()

    POOL = ThreadPoolExecutor(1)

    def test_idle_loop(n, loop):
        future = loop.run_in_executor(POOL, block)  # idle_loop
        if CURED: loop.run_until_complete(future)
        POOL.submit(int).result()

    @pytest.fixture(scope="function" if CURED else "module")
    def stack():
        with contextlib.ExitStack() as stack:
            yield stack

    @contextlib.contextmanager
    def loaded():
        data = block()
        yield data

    def test_exit_stack(n, stack):
        stack.enter_context(loaded())  # exit_stack

    WORKER = threading.local()

    class Runner:
        def __init__(self):
            self.pool = ThreadPoolExecutor(1, initializer=self.prepare)
        def prepare(self):
            WORKER.scratch = block()

    def test_pool(n):
        runner = Runner()
        runner.pool.submit(int).result()  # pool
        if CURED: runner.pool.shutdown()
"""

EXPECTED = {
    "thread": ("a thread that runs produce", "Stop the thread"),
    "lasting_thread": ("the thread that runs serve, in its local `done` in serve[3]", "Stop adding"),
    "idle_thread": ("the thread that runs work, in its local `result`", "`del` them before it waits"),
    "raises_parameter": ("test_it.test_raises_parameter (its parameters)", "inside the test"),
    "generator": ("test_it.STREAMS[4] (a local of batches)", "close() and drop it"),
    "task": ("a pending task that runs poll", "cancel()"),
    "traceback": ("test_it.ERRORS[4].__traceback__.tb_next.tb_frame (a local of fail)", "str(error)"),
    "lasting_exception": ("test_it.MISSING.__traceback__", "Raise a new exception"),
    "raises": ("test_it.EXPECTED[4].excinfo", "inside the test"),
    "timer": ("fixture loop._scheduled[", "cancel() its handle"),
    "idle_loop": ("fixture loop._ready[4]", "Await each future"),
    "exit_stack": ("fixture stack._exit_callbacks[4]", "closes with the test"),
    "pool": ("test_it.WORKER.scratch", "shut its pool down"),
}


class TestUnfinished(Cures):
    source = SOURCE
    expected = EXPECTED
