"""The manual's examples print what it shows, its links lead somewhere, and its reference is whole."""

import json
import re
import shlex
import shutil

import pytest
from harness import ROOT
from markdown_it import MarkdownIt

from pytest_hostmem import plugin
from pytest_hostmem._model.budgets import BUDGETS
from pytest_hostmem._model.kinds import Kind

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/**/*.md")]
FOR_CONTRIBUTORS = ("architecture.md", "rules.md")
MANUAL = [ROOT / "README.md", *(page for page in ROOT.glob("docs/*.md") if page.name not in FOR_CONTRIBUTORS)]
COMMAND = re.compile(r"^\$ (.*)\n", re.MULTILINE)
FIGURE = re.compile(r"([\d.]+)(?= [KMG]iB|%|x )")


def text_of(*pages):
    return "\n".join((ROOT / page).read_text(encoding="utf-8") for page in pages)


def tokens_of(page):
    return MarkdownIt().enable("table").parse(text_of(page))


def says_the_same(shown, printed):
    """Figures move a little from run to run, and so does the item of a holder that is named."""

    def words(line):
        return re.sub(r"\[\d+\]", "[]", FIGURE.sub("", line)).split()

    def figures(line):
        return [float(figure) for figure in FIGURE.findall(line)]

    return words(shown) == words(printed) and figures(shown) == pytest.approx(figures(printed), rel=0.1)


def assert_shows(shown, out):
    for part in re.split(r"^\.\.\.\n", shown, flags=re.MULTILINE):
        printed = iter(out.splitlines())
        for line in part.splitlines():
            assert any(says_the_same(line, each) for each in printed), f"not printed: {line}\n{out}"


def apply(diff, file):
    before = "".join(line[1:] for line in diff.splitlines(keepends=True) if line[0] != "+")
    after = "".join(line[1:] for line in diff.splitlines(keepends=True) if line[0] != "-")
    source = file.read_text(encoding="utf-8")
    assert source.count(before) == 1
    file.write_text(source.replace(before, after), encoding="utf-8")


@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md", "docs/findings.md", "docs/reference.md"])
def test_the_examples_print_what_is_shown(suite, page):
    shutil.copy(ROOT / "examples/findings/test_findings.py", suite.path)
    file = result = None
    for block in (token for token in tokens_of(page) if token.type == "fence"):
        if block.info == "python":
            file = suite.write(block.content, block.content.split()[1], prelude="")
        elif block.info == "diff":
            apply(block.content, file)
        elif block.info == "console":
            for command in COMMAND.findall(block.content):
                program, *arguments = shlex.split(command)
                result = {"pytest": suite.pytest, "hostmem": suite.hostmem}[program](*arguments)
            assert_shows(COMMAND.sub("", block.content), result.out)
        elif block.info == "text":
            assert_shows(block.content, result.out)
        elif block.info == "toml":
            suite.write(block.content, "pyproject.toml")
            assert suite.pytest(file.name).out.count("measured, no findings") == 1
    assert result is not None


def anchors_of(page):
    tokens = tokens_of(page)
    headings = [tokens[at + 1].content for at, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    broken = []
    for page in PAGES:
        for token in (child for block in tokens_of(page) for child in block.children or ()):
            link = token.attrs.get("href") or token.attrs.get("src")
            if not link or link.startswith("https://"):
                continue
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            is_shipped = ".github/" not in path  # the sdist lacks that folder
            if is_shipped and (not target.exists() or (anchor and anchor not in anchors_of(target))):
                broken.append(f"{page.name}: {link}")
    assert broken == []


def test_every_option_key_and_finding_is_named():
    parser = pytest.Parser(_ispytest=True)
    plugin.pytest_addoption(parser)
    options = [name for option in parser.getgroup("hostmem").options for name in option.names()]
    ini_keys = [key for key in parser._inidict if "--" + key.replace("_", "-") not in options]
    named = set(re.findall(r"`([\w-]+)[`=]", text_of(*MANUAL)))
    assert {*options, *ini_keys, *BUDGETS, *Kind} - named == set()


def test_the_public_keys_are_in_the_schema():
    schema = json.loads(text_of("pytest_hostmem/_storage/format-1.schema.json"))
    records = [set(record.get("properties", ())) for record in (schema, *schema["$defs"].values())]
    rows = re.findall(
        r"^\| (?:A|The) .*", text_of("docs/reference.md").partition("## The JSON")[2], re.MULTILINE
    )
    assert rows
    for row in rows:
        keys = set(re.findall(r"`(\w+)`", re.sub(r"\(.*?\)", "", row)))
        assert min((keys - record for record in records), key=len) == set()


def test_the_manual_is_short():
    assert len(text_of(*MANUAL).split()) < 10_000
