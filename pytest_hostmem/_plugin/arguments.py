"""pytest's command line, as far as it may be saved."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

import pytest

from .._host.ownership import package_of
from .._host.privacy import PublicText
from .._inspection import file_of
from .._model.placeholders import placeholder

# The values of these options are never private: they say only which tests ran, and how.
_PLAIN_OPTION = re.compile(
    r"-[ckmnpr]|--(hostmem-.*|deselect|ignore|ignore-glob|doctest-glob|config-file|rootdir|confcutdir"
    r"|import-mode|assert|capture|tb|color|dist|numprocesses|randomly-seed|last-failed-no-failures|lfnf)"
)
_PLAIN_INI_KEY = re.compile(
    r"hostmem(_\w+)?|python_(files|classes|functions)|testpaths|norecursedirs|pythonpath"
)
_OVERRIDE = ("-o", "--override-ini")
_LONG = re.compile(r"(--[\w-]+)(?:(=)(.*))?", re.DOTALL)
_SHORT = re.compile(r"-[lqsvx]*([A-Za-z])(=?)(.+)?", re.DOTALL)  # flags may come first, as in -xvk
_SMALL_NUMBER = re.compile(r"\d{1,4}")


def saved_arguments(config: pytest.Config) -> tuple[str, ...]:
    """The options without the tests to run. A placeholder stands for each value that is private."""
    words = list(map(str, config.invocation_params.args))[::-1]
    for test in config.option.file_or_dir or ():
        if test in words:
            words.remove(test)
    return tuple(_Redactor(config).redacted(words[::-1]))


class _Redactor:
    def __init__(self, config: pytest.Config) -> None:
        self._numbers = {str(value) for value in vars(config.option).values() if type(value) in (int, float)}
        plugins = config.pluginmanager.get_plugins()
        self._conftests = [each for each in plugins if (file := file_of(each)) and package_of(file) is None]

    def redacted(self, words: list[str]) -> Iterator[str]:
        option = ""
        for word in words:
            if match := _LONG.fullmatch(word):
                option = match[1]
            elif match := _SHORT.fullmatch(word):
                option = f"-{match[1]}"
            if match is None:
                is_syntax = word == "--" or (word.startswith("@") and os.path.isfile(word[1:]))
                yield word if is_syntax else self._value(option, word)
                option = "" if _PLAIN_OPTION.fullmatch(option) else option
            elif match[3] is None:
                yield word
            else:
                yield word[: match.start(3)] + self._value(option, match[3])

    def _value(self, option: str, value: str) -> str:
        if option in _OVERRIDE and "=" in value:
            key, _, setting = value.partition("=")
            return value if _PLAIN_INI_KEY.fullmatch(key) else f"{key}={self._value('', setting)}"
        is_plain = _PLAIN_OPTION.fullmatch(option) or _SMALL_NUMBER.fullmatch(value) or value in self._numbers
        return value if is_plain or PublicText().has(value, self._conftests) else placeholder()
