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
def test_examples_and_links(page, cli, saved, tmp_path, monkeypatch):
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
    for target in re.findall(r"\]\(([^)]+)\)", page.read_text()):
        assert (page.parent / target.partition("#")[0]).exists(), target


def test_generated_tables_are_current():
    for page, tables in generate.pages().items():
        assert (blocks.DOCS / page).read_text() == blocks.filled(page, tables), (
            "run python -m docs.generate"
        )


def test_the_python_page_declares_every_public_name():
    text = (ROOT / "docs/python.md").read_text()
    members = [name for name in vars(zsim.Result) if not name.startswith("_")]
    assert [name for name in (*zsim.__all__, *members) if f"`{name}" not in text] == []
