"""The short screens keep to 16 lines of 100 columns, and never drop what decides."""

from pathlib import Path

import pytest
from support import scenario

SCENARIOS = Path(__file__).parents[2] / "scenarios"
GAPS = [{"key": f"flag{n}", "reason": "it is odd, " * 30, "memory": "more"} for n in range(9)]
ONE_PLAN = ("--pin", "sharding.framework", "--pin", "parallel", "--jobs", 1)


def screen(run):
    lines = run.out.splitlines()
    assert 0 < len(lines) <= 16 and max(map(len, lines)) <= 100, run
    assert any(line.startswith("Next ") for line in lines)
    return " ".join(run.out.split())


@pytest.mark.parametrize("name", ["grpo", "save-runs-out", "straggler", "qlora"])
def test_a_run_fits_on_the_screen(name, cli):
    said = screen(cli("run", SCENARIOS / f"{name}.yaml"))
    assert " Peak " in said and " Step " in said


@pytest.mark.parametrize(
    "command", [("run",), ("checkpoint", "--resume-on", 2), ("compare",), ("plan", *ONE_PLAN)]
)
def test_many_long_gaps_leave_room_for_the_rest(command, cli, saved):
    path = saved(scenario(gaps=GAPS))
    said = screen(cli(*command, path))
    assert "flag0 (may need more)" in said and "also flag1, flag2 and 6 more" in said
    assert "flag8 (may need more)" in " ".join(cli(*command, path, "--details").out.split())


def test_a_long_comparison_shows_its_best_runs_and_counts_the_others(cli, saved):
    batches = "training.micro_batch=" + ",".join(map(str, range(1, 21)))
    run = cli("compare", saved(scenario("gpt2", 2)), "--vary", batches, "--jobs", 1)
    screen(run)
    *rows, more = run.out.split("\n\n")[1].splitlines()[1:]
    assert more == f"and {20 - len(rows)} more"
    assert rows[-1].split()[0] == "20"


def test_the_next_command_names_the_same_job(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my job.yaml").write_text("model: gpt2")
    said = screen(cli("run", "my job.yaml", "--ranks", 2, "--set", "training.micro_batch=2"))
    assert said.endswith("zsim plan 'my job.yaml' --ranks 2 --set training.micro_batch=2")
