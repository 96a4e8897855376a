"""Following a loop runs our code in the middle of a test, which must not notice."""

COLLECTS = """
    import threading, weakref
    from unittest import mock

    def collect():
        results = []
        for _ in range(100):
            results.append(np.ones(MiB, np.uint8))
            time.sleep(0.002)
"""


def test_mocks_of_builtins_get_no_call(suite):
    suite.write(f"""{COLLECTS}
    def test_it():
        with mock.patch("builtins.sorted", wraps=sorted) as spy, mock.patch("builtins.sum", side_effect=[42]):
            collect()
            assert (spy.call_count, sum([])) == (0, 42)
    """)
    assert suite.measure().counts == {"passed": 1}


def test_another_threads_locals_get_no_second_reference(suite):
    suite.write(f"""{COLLECTS}
    def test_it():
        done, survived = threading.Event(), []
        def work():
            while not done.is_set():
                array = np.ones(10)
                reference = weakref.ref(array)
                time.sleep(0.001)
                del array
                survived.append(reference() is not None)
        thread = threading.Thread(target=work)
        thread.start()
        sys.setswitchinterval(0.0001)
        collect()
        done.set()
        thread.join()
        assert survived and not any(survived)
    """)
    assert suite.measure().counts == {"passed": 1}
