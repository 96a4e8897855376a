"""What compat.py relies on, tried on the running pytest. A failure here means that pytest has changed."""

import re
import unittest
import warnings

import pytest
from harness import ROOT

from pytest_hostmem._host.captures import recorded_warnings
from pytest_hostmem._plugin import compat


@pytest.fixture
def inner():
    return "the inner value"


@pytest.fixture
def outer(inner):
    return [inner]


def test_earlier_warnings_are_in_the_hooks_history(pytestconfig):
    history = compat.earlier_warnings(pytestconfig)
    assert isinstance(history, list) and all("warning_message" in arguments for arguments, _ in history)


@pytest.fixture
def made_definitions(request):
    """The definitions of the fixtures that are set up from now on."""
    definitions = {}

    class Spy:
        def pytest_fixture_setup(self, fixturedef):
            definitions[fixturedef.argname] = fixturedef

    request.config.pluginmanager.register(spy := Spy())
    yield definitions
    request.config.pluginmanager.unregister(spy)


@pytest.mark.parametrize("size", [3])
def test_parametrize_values(request, size):
    assert compat.parametrize_values(request.node) == {"size": 3}


def test_captured_output(request):
    earlier = compat.sections_of(request.node)
    request.node.add_report_section("call", "stdout", "some text")
    assert compat.captured_output(request.node, earlier) == ["some text"]


class TestInAClass:
    def test_instance_of(self, request):
        assert compat.instance_of(request.node) is self


class InAUnittestCase(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        """So that pytest makes a fixture of it."""

    @pytest.fixture(autouse=True)
    def _remember_the_item(self, request):
        self.item = request.node

    def test_instance_of(self):
        assert compat.instance_of(self.item) is self

    def test_fixture_name(self):
        assert "InAUnittestCase.setUpClass" in map(compat.fixture_name, self.item.fixturenames)


@pytest.mark.parametrize("size", [3])
def test_added_attributes(request, size):
    request.node.result = "the user's"
    assert dict(compat.added_attributes(request.node)) == {"result": "the user's"}


def test_is_marked_to_skip(request):
    item = pytest.Function.from_parent(request.node.parent, name="test_other", callobj=lambda: None)
    item.add_marker(pytest.mark.skipif("1 > 2", reason="never"))
    assert not compat.is_marked_to_skip(item)
    item.add_marker(pytest.mark.skipif("2 > 1", reason="always"))
    assert compat.is_marked_to_skip(item)


@pytest.mark.filterwarnings("always")
def test_recorded_warnings():
    warnings.warn("for the record", stacklevel=1)
    assert str(recorded_warnings().pop().message) == "for the record"


def test_fixture_values(request, outer):
    assert compat.fixture_values(request.node)["outer"] is outer
    assert compat.fixture_values(request.node) is compat.fixture_values(request.node)


def test_requested_fixtures(request):
    request.getfixturevalue("outer")
    assert {"inner", "outer"} <= set(compat.requested_fixtures(request.node))


@pytest.fixture
def requesters(request):
    return list(compat.requesters_of(request))


@pytest.fixture
def asks_late(request):
    return request.getfixturevalue("requesters")


def test_requesters_of(asks_late):
    assert asks_late == ["asks_late"]


@pytest.fixture
def broken():
    raise KeyError


def test_fixture_result(request, made_definitions):
    value = request.getfixturevalue("inner")
    with pytest.raises(KeyError):
        request.getfixturevalue("broken")
    assert compat.fixture_result(made_definitions["inner"]) == (value, False)
    assert compat.fixture_result(made_definitions["broken"]).has_raised
    made_definitions["inner"].finish(request)
    assert compat.fixture_result(made_definitions["inner"]) is None


@pytest.mark.usefixtures("outer")
def test_fixture_graph(request):
    graph = compat.fixture_graph(request.node)
    assert graph.arguments == ("request",)
    assert "outer" in graph.roots
    assert "inner" not in graph.roots
    assert graph.needs["outer"] == ["inner"]


def test_is_strict_xpass(suite):
    suite.write(
        """
        from pytest_hostmem._plugin import compat

        def pytest_runtest_logreport(report):
            if report.failed:
                print(report.head_line, compat.is_strict_xpass(report))
        """,
        "conftest.py",
    )
    suite.write("@pytest.mark.xfail(strict=True)\ndef test_cured(): pass\ndef test_fails(): assert False")
    assert re.findall(r"(test_\w+) (True|False)", suite.pytest().out) == [
        ("test_cured", "True"),
        ("test_fails", "False"),
    ]


@pytest.mark.parametrize(("tell", "option"), [("tell_last_failed", "--lf"), ("tell_stepwise", "--sw")])
def test_telling_one_plugin_of_a_failure(suite, tell, option):
    suite.write(f"""
        from pytest_hostmem._plugin import compat

        def test_first(): pass
        def test_second(): pass

        def test_third(pytestconfig):
            report = pytest.TestReport("test_it.py::test_second", ("", 0, ""), {{}}, "failed", "why", "call")
            compat.{tell}(pytestconfig, report)
    """)
    assert suite.pytest(option).counts == {"passed": 3}
    assert re.findall(r"::(\w+) PASSED", suite.pytest(option, "-v").out)[0] == "test_second"


def test_the_order_of_a_teardown(suite):
    suite.write("""
        from pytest_hostmem._plugin import compat

        @pytest.fixture(scope="module")
        def wide():
            yield
            print("<wide>")

        @pytest.fixture
        def own():
            yield
            print("<own>")

        def test_without(request): assert not compat.ends_wide_fixtures(request.node, None)

        def test_with(request, wide, own):
            item = request.node
            assert list(compat.open_scopes(item)) == item.listchain()
            assert compat.ends_wide_fixtures(item, None)
            assert not compat.ends_wide_fixtures(item, request.session.items[0])
            assert not compat.may_be_rerun(item)
            compat.add_last_finalizer(item, lambda: (print("<last>"), compat.tear_down(item, None), print("<end>")))
    """)
    result = suite.pytest("-s")
    assert result.counts == {"passed": 2}
    assert re.findall(r"<(\w+)>", result.out) == ["own", "last", "wide", "end"]


def test_no_other_file_imports_pytests_private_modules():
    sources = (ROOT / "pytest_hostmem").rglob("*.py")
    importers = [file.name for file in sources if re.search(r"(from|import) _pytest", file.read_text())]
    assert importers == ["compat.py"]
