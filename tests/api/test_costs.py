"""Further runs and slow libraries are paid for only by those who ask."""

import subprocess
import sys

import pytest
from support import ROOT, scenario

import zsim
from zsim.api import result as result_module

SLOW = {"pandas", "matplotlib", "joblib"}
COMMAND = "from zsim.cli.app import main\ntry: main()\nexcept SystemExit as e: assert not e.code"


def imported_by(code, *arguments):
    program = f"{code}\nimport sys; print('modules:', *sys.modules)"
    command = [sys.executable, "-c", program, *map(str, arguments)]
    printed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    return set(printed.rpartition("modules:")[2].split())


def test_a_verdict_imports_no_slow_library(saved):
    code = "import sys, zsim; zsim.simulate(sys.argv[1]).verdict"
    assert not imported_by(code, saved(scenario())) & SLOW


def test_a_plain_run_imports_no_slow_library(saved):
    assert not imported_by(COMMAND, "run", saved(scenario())) & SLOW


@pytest.mark.parametrize("arguments", [["--help"], ["plan", "--help"]])
def test_help_imports_none_of_the_work(arguments):
    work = {"numpy", "rich.progress", "zsim.api"}
    assert not imported_by(COMMAND, *arguments) & (SLOW | work)


def test_limits_and_fix_are_found_once_and_only_when_asked_for(monkeypatch):
    asked, advice_on = [], result_module.advice_on
    monkeypatch.setattr(result_module, "advice_on", lambda o: asked.append(o) or advice_on(o))
    result = zsim.simulate(scenario())
    brief = result.to_dict(advice=False)
    assert result.verdict in repr(result)
    assert result.warnings == brief["warnings"]
    assert not asked
    assert result.to_dict() == brief | {
        "limits": result.limits,
        "remedy": result.fix,
        "batching": [],
    }
    assert len(asked) == 1


def test_the_fix_makes_the_job_fit():
    job = zsim.load(scenario("gpt2", 2, training={"sequence_length": 1024, "micro_batch": 256}))
    result = zsim.simulate(job)
    fixed = zsim.simulate(job.replace(result.fix["change"]))
    assert (result.verdict, fixed.verdict) == ("out-of-memory", "fits")
    assert fixed.step_time == result.fix["step_time"]
