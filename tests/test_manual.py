import re
from dataclasses import fields

import pytest
from evidence import rows
from manual import ROOT, blocks, commands, run_python, write_files

from execproof import Guard
from execproof.schemas.settings import Settings, load_settings

PAGES = sorted(path.relative_to(ROOT) for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(
        r"\]\((?!\w+:)([^)#\s]*)(?:#([^)]*))?\)", (ROOT / page).read_text("utf-8")
    ):
        file = (ROOT / page).parent / target if target else ROOT / page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert [page for page in PAGES if page.parent.name == "docs" and f"({page})" not in readme] == []


def test_the_readme_guards_queries_and_proves(home, cli):
    *_, trace_id = run_python("README.md").split()
    printed = [
        cli(*(trace_id if word == "TRACE_ID" else word for word in command)).stdout
        for command in commands("README.md")
    ]
    assert "refund_limit" in printed[0]
    assert "Verified" in printed[-1]


def test_the_guard_page_runs(home):
    run_python("docs/guard.md")
    assert rows("SELECT policy_id FROM violations") == [("refund_limit",)]


def test_the_settings_page_is_complete_and_its_file_loads(home):
    write_files("docs/settings.md")
    assert load_settings().retention_days == 365
    page = (ROOT / "docs/settings.md").read_text("utf-8")
    assert [each.name for each in fields(Settings) if f"`{each.name}`" not in page] == []


def test_every_query_of_the_cookbook_finds_something(home, cli):
    cli("demo", "--home", home)
    guard = Guard(None)
    guard.trace().open()
    guard.flush()
    answers = [rows(sql) for _, sql in blocks("docs/queries.md", "sql")]
    assert all(answers)
    assert [total for _, total in answers[1]] == [500]
    assert "[masked card]" in answers[2][0][3]
    for command in commands("docs/queries.md"):
        assert cli(*command).stdout
