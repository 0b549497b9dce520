import re
import shlex
from pathlib import Path

import pytest

from docs.derive import derived
from fedsmear.cli.main import main

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_derived_tables_are_up_to_date(page):
    assert derived(page.read_text()) == page.read_text(), "run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w-]", "", each.lower().replace(" ", "-")) for each in headings}, target


@pytest.mark.slow
def test_the_tutorials_commands_work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    commands = re.findall(r"^fedsmear (.*)", (ROOT / "docs/tutorial.md").read_text(), re.MULTILINE)
    assert [main(shlex.split(command)) for command in commands] == [0] * 6
    assert all(Path(file).exists() for file in ("run/report.html", "found.csv", "private-run/model"))
