"""A test may close our descriptors, and take their numbers."""

import sys

from harness import import_extension, mib

import_extension()


def test_measuring_goes_on_after_a_test_has_closed_all_descriptors(suite):
    suite.write("""
        def test_large():
            np.ones(96 * MiB, "u1")

        def test_closing():
            os.closerange(3, 4096)
            np.ones(32 * MiB, "u1")

        def test_later():
            np.ones(16 * MiB, "u1"), np.zeros(64 * MiB, "u1").max()
    """)
    run = suite.measure("-s", "-p", "no:faulthandler", "-p", "no:logging")  # these would miss their own
    assert run.code == 0, run.out
    assert [test["peak"] for test in run.tests] == [mib(96), mib(32), mib(16)]
    assert run.test("test_later")["live_peak"] == mib(16, within=1)
    assert run.run["warnings"] == []
    assert "3 tests measured" in suite.hostmem("report").out  # from the journal


def test_a_dump_of_stacks_leaves_alone_a_file_that_has_taken_its_number(suite):
    script = """
        import os
        from pytest_hostmem._host.stacks import ThreadDump

        dump = ThreadDump()
        with open("mine", "w+", buffering=1) as file:
            print("my text", file=file)
            os.dup2(file.fileno(), dump._descriptor)
        print([frames[-1].function for frames in dump.stacks().values()], open("mine").read())
    """
    assert suite.command(sys.executable, suite.write(script, "dump.py")).out == "['<module>'] my text\n\n"
