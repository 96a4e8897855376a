"""Text from the running program reaches an output only if it stands in a test's id or in the source."""

import base64
import json
import re
import shutil
import zlib
from pathlib import Path

import pytest
from harness import Suite, mib

from pytest_hostmem._capture.faults import Faults
from pytest_hostmem._model.sizes import parse_size

SECRET = "xyzzy42"
ENVIRONMENT = {"TOKEN": SECRET}
# The last release that saved such text wrote it, from SOURCE.
OLD_BASELINE = Path(__file__).parents[1] / "data/baseline-with-private-text.json"

SOURCE = """
    import dataclasses, enum, pathlib, types

    TOKEN = os.environ["TOKEN"]
    SCALE = int(os.environ.get("SCALE", 1))
    POOLS = {TOKEN: [], TOKEN * 9: [], "spare": []}
    Key = enum.Enum("Key", [TOKEN])

    @dataclasses.dataclass
    class Login:
        user: str
        password: str = dataclasses.field(repr=False)

    VALUES = {
        "text": TOKEN,
        "bytes": TOKEN.encode(),
        "long": TOKEN * 40,
        "dict": {"key": TOKEN, "rows": 4},
        "keys": {TOKEN: 4, TOKEN.encode(): 5},
        "nested": [(TOKEN, 2), {"a", TOKEN}],
        "record": Login("u", TOKEN),
        "namespace": types.SimpleNamespace(**{TOKEN: 3}),
        "member": Key[TOKEN],
        "path": pathlib.Path(TOKEN),
        "scalar": np.str_(TOKEN),
        "dtype": np.dtype([(TOKEN, "u1")]),
        "array": np.ones(2, [(TOKEN, "u1")]),
    }

    @pytest.mark.parametrize("value", VALUES.values(), ids=VALUES)
    def test_named(value):
        np.ones(SCALE * 16 * MiB, np.uint8)

    @pytest.mark.parametrize("config", [{"mib": mib, "auth": TOKEN, "op": "add"} for mib in (16, 32)])
    def test_placed(config):
        np.ones(SCALE * config["mib"] * MiB, np.uint8)

    @pytest.mark.parametrize("n", range(5))
    @pytest.mark.parametrize("length", [1, 9])
    def test_leaks(length, n):
        POOLS[TOKEN * length].append(np.ones(4 * MiB, np.uint8))

    @pytest.mark.skipif("SKIP" in os.environ, reason="asked")
    @pytest.mark.parametrize("n", range(5))
    @pytest.mark.parametrize("value", [TOKEN], ids=["text"])
    def test_optional(value, n):
        POOLS[TOKEN].append(np.ones(8 * MiB, np.uint8))
"""

OPTIONS = """
    def pytest_addoption(parser):
        parser.addoption("--token")
        parser.addoption("--device", choices=["cpu", "cuda"])
        parser.addoption("--rows", type=int)
        parser.addoption("--login", nargs=2)
        parser.addini("db_password", "")
"""


def text_of(file):
    """With the HTML's packed data unpacked."""
    text = file.read_bytes().decode(errors="replace")
    blocks = re.findall(r">(eF[A-Za-z0-9+/=]+)<", text) if file.suffix == ".html" else []
    return "".join([text, *(zlib.decompress(base64.b64decode(block)).decode() for block in blocks)])


def files_with_the_secret(suite):
    files = (file for file in suite.path.rglob("*") if file.is_file())
    return [file.name for file in files if SECRET in text_of(file)]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    suite = Suite(tmp_path_factory.mktemp("private"))
    suite.write(SOURCE)
    suite.write(OPTIONS, "conftest.py")
    options = f"--token={SECRET} --token {SECRET} --login {SECRET} {SECRET}2 --device cuda --rows=123456"
    options += f" -o db_password={SECRET} -qodb_password={SECRET} --override-ini=db_password={SECRET}"
    options += " -vvv --hostmem-html=run.html --hostmem-strict --junitxml=junit.xml"
    return suite, suite.measure(*options.split(), "-k", "not absent", "test_it.py", env=ENVIRONMENT)


def test_no_output_has_the_secret(project):
    suite, result = project
    forms = ("--markdown=r.md", "--speedscope=r.speedscope", "--html=r.html", "--json=r.json")
    later = [suite.hostmem("report", "-vv", *forms), suite.hostmem("baseline", "-o", "baseline.json")]
    assert [each.code for each in later] == [0, 0]
    assert "test_it.POOLS[<str #" in (suite.path / "junit.xml").read_text().replace("&lt;", "<")
    assert "'password': '<str #" in text_of(suite.path / "run.html").replace("\\u003c", "<")
    assert SECRET not in "".join(each.out for each in (result, *later))
    assert files_with_the_secret(suite) == []


def test_numbers_and_the_sources_text_stay(project):
    result = project[1]
    values = {name: result.test(f"[{name}]")["params"]["value"] for name in ("dict", "keys", "record")}
    assert values == {
        "dict": {"key": "<str #1>", "rows": 4},
        "keys": {"<key 0>": 4, "<key 1>": 5},
        "record": {"user": "u", "password": "<str #1>"},
    }
    assert result.test("[keys]")["factors"] == {"[*value.values()][0]": 4}
    assert result.test("[config1]")["params"] == {"config": {"mib": 32, "auth": "<str #1>", "op": "add"}}


def test_the_options_that_say_which_tests_ran_stay(project):
    assert " ".join(project[1].run["arguments"][3:]) == (
        "--token=<str> --token <str> --login <str> <str> --device cuda --rows=123456"
        " -o db_password=<str> -qodb_password=<str> --override-ini=db_password=<str>"
        " -vvv --hostmem-html=run.html --hostmem-strict --junitxml=<str> -k not absent"
    )


def test_text_stays_where_it_is_a_dtype_or_in_the_id_or_in_a_module_that_the_test_imports(suite):
    suite.write("CONFIGS = [{'op': 'sort'}]", "configs.py")
    suite.write("UNRELATED = 'other'", "unrelated.py")
    suite.write("import unrelated", "test_another.py")
    suite.write("""
        from configs import CONFIGS

        @pytest.mark.parametrize("word", os.environ["WORDS"].split())
        def test_shown(word): pass

        @pytest.mark.parametrize("word", [*os.environ["WORDS"].split(), *CONFIGS], ids=list("12345"))
        def test_hidden(word): pass
    """)
    tests = suite.measure(env={"WORDS": "größe bfloat16 key.f32 other"}).tests
    assert [test["params"]["word"] for test in tests] == [
        *("größe", "bfloat16", "key.f32", "other"),
        *("<str #1>", "bfloat16", "<str #2>", "<str #3>", {"op": "sort"}),
    ]


def test_workers_agree_on_which_cases_share_a_private_text(suite):
    suite.write("""
        @pytest.mark.parametrize("n", range(4))
        @pytest.mark.parametrize("word", os.environ["WORDS"].split(), ids=list("123"))
        def test_it(word, n): pass
    """)
    tests = suite.measure("-p", "xdist", "-n2", env={"WORDS": "alpha beta gamma"}).tests
    assert len({test["worker"] for test in tests}) == 2
    found = {(test["nodeid"].partition("[")[2][0], test["params"]["word"]) for test in tests}
    assert found == {(n, f"<str #{n}>") for n in "123"}


def test_reading_the_source_adds_nothing_to_a_tests_figures(suite):
    suite.write("".join(f"name_{n} = 'literal number {n}'\n" for n in range(20_000)), "conftest.py")
    suite.write("""
        @pytest.mark.parametrize("config", [{"mib": 4}, {"mib": 4, "key": os.environ["TOKEN"]}])
        def test_it(config): np.ones(config["mib"] * MiB, np.uint8)
    """)
    figures = [(test["peak"], test["retained"]) for test in suite.measure(env=ENVIRONMENT).tests]
    assert figures == [(mib(4, within=1), 0)] * 2


def test_the_message_of_a_models_exception_is_not_saved(suite):
    suite.write("""
        def model():
            raise ValueError(f"no access with {os.environ['TOKEN']}")

        def plain_model():
            raise ValueError("not yet written")

        @pytest.mark.hostmem(peak=model)
        def test_raises(): pass

        @pytest.mark.hostmem(peak=plain_model)
        def test_raises_what_its_source_says(): pass

        @pytest.mark.hostmem(peak=lambda: os.environ["TOKEN"])
        def test_returns(): pass
    """)
    result = suite.measure("--hostmem-report-only", env=ENVIRONMENT)
    warnings = "\n".join(result.run["warnings"])
    assert "model raised ValueError\n" in warnings and "ValueError: not yet written" in warnings
    assert "returned something unusable" in warnings
    assert (SECRET in result.out, files_with_the_secret(suite)) == (False, [])


def test_an_error_of_ours_is_told_without_the_value_that_caused_it():
    warnings, reasons = [], {}
    with Faults(warnings.append).step(reasons, "peak"):
        int(SECRET)
    with Faults(warnings.append).step(reasons, "retained"):
        parse_size(SECRET)
    assert "ValueError (test_private_text.py:" in warnings[0]
    assert re.search(r"ValueError: <str #\d+> is not a size", reasons["retained"])
    assert SECRET not in str([warnings, reasons])


@pytest.mark.skipif(not Path("/dev/shm").is_dir(), reason="needs /dev/shm")
def test_a_file_on_a_tmpfs_is_reported_without_its_private_name(suite):
    suite.write("""
        from multiprocessing import shared_memory

        def filled(name):
            segment = shared_memory.SharedMemory(name, create=True, size=32 * MiB)
            np.frombuffer(segment.buf, np.uint8)[:] = 1
            segment.close()

        def test_private(): filled(f"{os.environ['TOKEN']}-{os.getpid()}")
        def test_public(): filled(f"hostmem-test-{os.getpid()}")
    """)
    result = suite.measure(env=ENVIRONMENT)  # Python's resource tracker removes them
    private, public = (finding["holder"] for finding in result.findings("shared_memory"))
    assert re.fullmatch(r"/dev/shm/<str #\d+>", private) and public.startswith("/dev/shm/hostmem-test-")
    assert files_with_the_secret(suite) == []


def test_a_scripts_arguments_are_not_saved(suite):
    source = "import sys\nKEPT = {'data': {sys.argv[1]: b'x' * (32 << 20)}}"
    suite.write(source, "script.py")
    result = suite.hostmem("run", "-v", "--json=run.json", "--html=run.html", "script.py", SECRET)
    assert "KEPT['data'][<str #1>]" in (suite.path / "run.json").read_text()
    assert (SECRET in result.out, files_with_the_secret(suite)) == (False, [])


def test_isolate_is_given_the_values_that_were_not_saved(suite):
    suite.write(OPTIONS, "conftest.py")
    suite.write("""
        def test_it(pytestconfig):
            if not pytestconfig.option.token:
                pytest.skip("no token")
            np.ones(pytestconfig.option.rows * MiB, np.uint8)
    """)
    suite.measure("--token", SECRET, "--rows", "40", "-o", f"db_password={SECRET}")
    refused = suite.hostmem("isolate", "test_it")
    assert refused.code == 2 and "no value for --token, db_password, since" in refused.out.splitlines()[-1]
    result = suite.hostmem("isolate", "test_it", "--", f"--token={SECRET}")
    assert result.code == 0 and "no value for db_password, since" in result.out
    assert int(re.search(r"(\d+) MiB alone", result.out)[1]) << 20 == mib(40)


class TestOldBaseline:
    @pytest.fixture
    def suite(self, suite):
        suite.write(SOURCE)
        shutil.copy(OLD_BASELINE, suite.path / "baseline.json")
        return suite

    def test_its_cases_match_and_its_leaks_are_known(self, suite):
        result = suite.measure("--hostmem-baseline=baseline.json", "--hostmem-strict", env=ENVIRONMENT)
        comparison = result.run["baseline"]
        assert (result.code, comparison["new"], comparison["missing"]) == (0, [], []), result.out
        assert [finding["accepted"] for finding in result.findings("growth")] == [True, True]
        assert files_with_the_secret(suite) == ["baseline.json"]

    def test_its_cases_regress_also_after_the_token_has_changed(self, suite):
        options = ("--hostmem-baseline=baseline.json", "-k", "named or placed")
        result = suite.measure(*options, env={"TOKEN": "plugh7", "SCALE": "6"})
        assert result.counts["failed"] == len(result.findings("regression")) == len(result.tests) == 15

    @pytest.mark.parametrize("run", ["whole", "skipping", "unfinished", "unredacted"])
    def test_an_update_scrubs_it_and_keeps_every_figure(self, suite, run):
        def figures():
            lines = json.loads((suite.path / "baseline.json").read_text())["tests"]
            return [(line["id"], line["live_peak"], line.get("growth")) for line in lines]

        before = figures()
        options = ("-k", "placed") if run == "unfinished" else ()
        saved = suite.measure(*options, env=ENVIRONMENT | ({"SKIP": "1"} if run == "skipping" else {})).run
        text = json.dumps(saved | {"finished": run != "unfinished", "redacted": run != "unredacted"})
        (suite.path / "run.json").write_text(
            re.sub(r"<str #\d+>(?=\")", SECRET, text) if run == "unredacted" else text
        )
        assert suite.hostmem("baseline", "run.json", "-o", "baseline.json").code == 0
        assert SECRET not in (suite.path / "baseline.json").read_text()
        assert figures() == before
        result = suite.measure("--hostmem-baseline=baseline.json", "--hostmem-strict", env=ENVIRONMENT)
        assert (result.code, result.run["baseline"]["new"]) == (0, []), result.out
