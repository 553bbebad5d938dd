"""Further runs and slow libraries are paid for only by those who ask."""

import subprocess
import sys

import pytest
from support import ROOT, scenario

import zsim
from zsim.api import result as result_module

SLOW = {"pandas", "matplotlib", "plotly", "jinja2", "joblib", "bs4", "torch", "zsim.planner"}
READERS = {"zsim.jobfiles.tools", "zsim.jobfiles.shell"}
COMMAND = "from zsim.cli.app import main\ntry: main()\nexcept SystemExit as e: assert not e.code"


def imported_by(code, *arguments):
    program = f"{code}\nimport sys; print('modules:', *sys.modules)"
    command = [sys.executable, "-c", program, *map(str, arguments)]
    printed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    return set(printed.rpartition("modules:")[2].split())


def counting(monkeypatch, *names):
    calls = []
    for name in names:
        real = getattr(result_module, name)
        monkeypatch.setattr(result_module, name, lambda o, n=name, f=real: calls.append(n) or f(o))
    return calls


def test_a_verdict_imports_no_slow_library(saved):
    code = "import sys, zsim; zsim.simulate(sys.argv[1]).verdict"
    assert not imported_by(code, saved(scenario())) & (SLOW | READERS | {"rich"})


def test_a_plain_run_imports_no_slow_library(saved):
    assert not imported_by(COMMAND, "run", saved(scenario())) & (SLOW | READERS)


def test_a_scenarios_fix_imports_no_reader(saved):
    job = scenario("gpt2", 2, training={"sequence_length": 1024, "micro_batch": 256})
    assert not imported_by(COMMAND, "run", saved(job)) & (SLOW | READERS)


def test_a_run_of_a_job_file_imports_no_slow_library(saved):
    recipe = {"model_name_or_path": "gpt2", "per_device_train_batch_size": 1, "bf16": True}
    imported = imported_by(COMMAND, "run", saved(recipe), "--ranks", 2)
    assert imported & (SLOW | READERS) == READERS


@pytest.mark.parametrize("arguments", [["--help"], ["plan", "--help"]])
def test_help_imports_none_of_the_work(arguments):
    work = {"numpy", "rich", "zsim.api"}
    assert not imported_by(COMMAND, *arguments) & (SLOW | work)


def test_limits_and_fix_are_found_once_and_only_when_asked_for(monkeypatch):
    asked = counting(monkeypatch, "limits_of", "changes_for")
    result = zsim.simulate(scenario())
    brief = result.to_dict(advice=False)
    assert result.verdict in repr(result)
    assert result.warnings == brief["warnings"]
    assert not asked
    advice = {"limits": result.limits, "remedy": result.fix, "batching": result.batching}
    assert result.to_dict() == brief | advice
    assert asked == ["changes_for", "limits_of"]


def test_only_the_details_rerun_the_job_for_its_limits(cli, saved, monkeypatch):
    asked = counting(monkeypatch, "limits_of")
    assert "\nLimit " not in cli("run", saved(scenario())).out
    assert not asked
    assert "\nLimit " in cli("run", saved(scenario()), "--details").out


def test_the_fix_makes_the_job_fit():
    job = zsim.load(scenario("gpt2", 2, training={"sequence_length": 1024, "micro_batch": 256}))
    result = zsim.simulate(job)
    fixed = zsim.simulate(job.replace(result.fix["change"]))
    assert (result.verdict, fixed.verdict) == ("out-of-memory", "fits")
    assert fixed.step_time == result.fix["step_time"]
