"""benchmarks/timings.py keeps up with the commands and the API. Nothing is timed here."""

import shlex
from importlib import import_module
from pathlib import Path

import pytest

from fedsmear.api import MODULES
from fedsmear.cli.main import _parse
from fedsmear.cli.parser import build_parser


@pytest.fixture
def timings(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return import_module("timed_rows")


def commands(parser, words=()):
    below = next((action.choices for action in parser._actions if isinstance(action.choices, dict)), {})
    return {each for word, own in below.items() for each in commands(own, (*words, word))} or {" ".join(words)}


def test_every_command_and_api_name_has_a_row_or_a_reason(timings):
    names = {"--help", *commands(build_parser()), *(f"fedsmear.{name}" for name in MODULES)}
    timed = {row.name for row in timings.ROWS.values() if row.timed}
    assert timed == names - timings.NOT_TIMED.keys() and timings.NOT_TIMED.keys() <= names


def test_each_row_is_a_valid_command_and_follows_what_it_needs(timings):
    earlier = set()
    for title, row in timings.ROWS.items():
        assert earlier.issuperset(row.needs), title
        earlier.add(title)
        if isinstance(row.does, str) and row.name != "--help":
            assert _parse(shlex.split(f"{row.name} {row.does.replace('{patients}', '1')}")).handler
