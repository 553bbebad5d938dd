"""The manual's examples run, its tables are current, and its links lead somewhere."""

import re
import shlex
import shutil

import pytest
from measured import nccl_log
from support import DATA, ROOT, SCENARIOS

import zsim
from docs import blocks, generate

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, cli, saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(SCENARIOS, "scenarios")
    shutil.copy(DATA / "frameworks/ds_configs/zero1_commented.json", "ds_config.json")
    saved(nccl_log("new"), "nccl.log")
    for language, code in re.findall(
        r"^```(\w+)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE
    ):
        if language == "python":
            exec(code, {})
        elif language == "yaml":
            zsim.simulate(saved(code, "example.yaml"))
        for line in re.findall(r"^zsim (.*)", code, re.MULTILINE) if language == "sh" else ():
            run = cli(*shlex.split(line, comments=True))
            assert run.status == line.endswith("# exits 1"), run.err


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_generated_tables_are_current():
    for page, tables in generate.pages().items():
        assert (blocks.DOCS / page).read_text() == blocks.filled(page, tables), (
            "run python -m docs.generate"
        )


def test_the_manual_declares_every_public_name():
    results = (ROOT / "docs/reference.md").read_text().partition("## Python results")[2]
    text = (ROOT / "docs/python.md").read_text() + results.partition("\n## ")[0]
    members = [name for name in vars(zsim.Result) if not name.startswith("_")]
    assert [name for name in (*zsim.__all__, *members) if f"`{name}" not in text] == []
