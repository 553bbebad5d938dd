"""No command loses a user's file, or leaves a folder that mixes two runs."""

import csv
import json
import os
import resource
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import pytest
from measured import nccl_log
from support import scenario

import zsim
from zsim.analysis import sweep
from zsim.io.output_files import RECORD, save_file, save_folder
from zsim.report.outputs import csv_text

ONE_PLAN = [
    *("--pin", "sharding.framework", "--pin", "sharding.stage", "--pin", "training.recompute"),
    *("--pin", "checkpoint.mode", "--pin", "parallel", "--top", 1, "--jobs", 1),
]
OLD, NEW = {"a": "old", "b": "old", "gone": "old"}, {"a": "new", "b": "new" * 999, "c": "new"}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def texts(folder):
    return {name: raw.decode() for name, raw in contents(folder).items() if name != RECORD}


def test_a_plan_does_not_replace_the_ds_config_that_it_read(cli, saved, tmp_path):
    config = saved({"zero_optimization": {"stage": 2}, "bf16": {"enabled": True}}, "ds_config.json")
    path = saved(scenario(sharding={"framework": "deepspeed", "options": config.name}))
    before = contents(tmp_path)
    run = cli("plan", path, *ONE_PLAN, "--out", tmp_path)
    assert (run.status, contents(tmp_path)) == (2, before)
    assert "ds_config.json: this command read it" in run.err
    assert "deepspeed" in run.out
    assert cli("plan", path, *ONE_PLAN, "--out", tmp_path, "--force").status == 0
    assert "train_batch_size" in config.read_text()


def test_a_file_that_zsim_wrote_and_then_read_is_kept(cli, saved, tmp_path):
    path, exported = saved(scenario()), tmp_path / "map.json"
    assert [cli("partition", path, "--export", exported).status for _ in range(2)] == [0, 0]
    run = cli("partition", path, "--set", "sharding.partition=map.json", "--export", exported)
    assert run.status == 2
    assert "this command read it" in run.err


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("report.html", "run run.yaml --out ."),
        ("runs.csv", "compare run.yaml --out ."),
        ("files.csv", "checkpoint run.yaml --out ."),
        ("calibration.yaml", "calibrate nccl.log --out ."),
        ("map.json", "partition run.yaml --export map.json"),
        ("memory.png", "plot run.yaml memory"),
        ("new.yaml", "init --model gpt2 --ranks 2 -o new.yaml"),
    ],
)
def test_no_command_replaces_a_users_file(name, command, cli, saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved(scenario(ranks=2)), saved("mine", name)
    saved(nccl_log("new", sizes=[2**20, 2**26]), "nccl.log")
    before, run = contents(tmp_path), cli(*command.split())
    assert (run.status, contents(tmp_path)) == (2, before)
    assert f"{name}: " in run.err
    assert "--force" in run.err


def test_a_result_that_was_edited_is_the_users(tmp_path, caplog):
    save_folder(tmp_path, OLD, "plan")
    (tmp_path / "a").write_text("edited"), (tmp_path / "gone").write_text("edited")
    with pytest.raises(zsim.ScenarioError, match="a: it has changed since zsim wrote it"):
        save_folder(tmp_path, NEW, "plan")
    save_folder(tmp_path, NEW, "plan", force=True)
    assert texts(tmp_path) == NEW | {"gone": "edited"}
    assert "from an earlier run: gone" in caplog.text


def test_a_second_plan_takes_the_first_ones_files_away(cli, saved, tmp_path):
    path, out = saved(scenario(sharding="fsdp")), tmp_path / "out"
    cli("plan", path, *ONE_PLAN, "--out", out)
    assert {"plan.yaml", "keyword_arguments.json"} < contents(out).keys()
    saved("mine", "out/notes.txt")
    cli("plan", path, *ONE_PLAN, "--set", "cluster.device.memory=1MiB", "--out", out)
    assert contents(out).keys() == {"report.html", "plans.csv", "frontier.png", "notes.txt", RECORD}


def test_another_commands_files_stay_and_are_named(tmp_path, caplog):
    save_folder(tmp_path, OLD, "calibrate")
    save_folder(tmp_path, NEW, "run")
    assert texts(tmp_path) == OLD | NEW
    assert "from an earlier run: gone" in caplog.text


@contextmanager
def files_of_at_most(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_failed_write_leaves_all_of_the_old(tmp_path):
    save_folder(tmp_path, OLD, "run")
    before = contents(tmp_path)
    with pytest.raises(zsim.ScenarioError, match="b: cannot write it"), files_of_at_most(2500):
        save_folder(tmp_path, NEW, "run")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("renames", range(1, 9))
def test_ctrl_c_after_any_rename_leaves_all_of_the_old(renames, tmp_path, monkeypatch):
    save_folder(tmp_path, OLD, "run")
    before, done = contents(tmp_path), []

    def replace(source, target, real=Path.replace):
        done.append(real(source, target))
        if len(done) == renames:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "replace", replace)
    with pytest.raises(KeyboardInterrupt):
        save_folder(tmp_path, NEW, "run")
    assert contents(tmp_path) == before


def test_an_interrupted_sweep_goes_beside_a_finished_report(cli, saved, tmp_path, monkeypatch):
    def simulate(job, real=sweep.simulate):
        if job.settings.cluster.ranks == 2:
            raise KeyboardInterrupt
        return real(job)

    out = tmp_path / "out"
    command = ("compare", saved(scenario()), "--vary", "cluster.ranks=1,2", "--out", out)
    cli(*command)
    before = contents(out)
    monkeypatch.setattr(sweep, "simulate", simulate)
    run = cli(*command)
    assert (run.status, contents(out)) == (130, before)
    assert "keeps its earlier report" in run.err
    assert len(pd.read_csv(out / "interrupted/runs.csv")) == 1


@pytest.fixture(params=["init", "partition"])
def write_to(request, cli, saved):
    """Runs a command that writes one file, and gives a word that the file must hold."""
    command, word = {
        "init": (("init", "--model", "gpt2", "--ranks", 2, "--force", "-o"), b"gpt2"),
        "partition": (("partition", saved(scenario()), "--force", "--export"), b"tensors"),
    }[request.param]
    return lambda path: (cli(*command, path), word)


def test_a_link_stays_a_link_and_its_target_keeps_its_mode(write_to, saved, tmp_path):
    target, link = saved("old", "elsewhere/target"), tmp_path / "link"
    link.symlink_to(target), target.chmod(0o600)
    _, word = write_to(link)
    assert link.is_symlink()
    assert word in target.read_bytes()
    assert target.stat().st_mode & 0o777 == 0o600


def test_a_fifo_is_written_into(write_to, tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    with os.fdopen(os.open(fifo, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        _, word = write_to(fifo)
        assert word in reader.read()
    assert fifo.is_fifo()


@pytest.mark.parametrize("name", ["x" * 300, "x" * 300 + "/a", "run.yaml/a", "loop", "loop/a", "."])
def test_a_path_that_cannot_be_written_is_bad_input(name, write_to, tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    run, _ = write_to(tmp_path / name)
    assert run.status == 2
    assert "cannot write it" in run.err


@pytest.mark.skipif(os.geteuid() == 0, reason="root can enter any folder")
def test_a_folder_that_cannot_be_entered(write_to, tmp_path):
    (tmp_path / "locked").mkdir(mode=0)
    assert "Permission denied" in write_to(tmp_path / "locked/a")[0].err


def test_the_longest_name_and_an_empty_file_can_be_written(saved):
    path = saved("", "x" * 255)
    save_file(path, "new")
    assert path.read_text() == "new"


def test_a_carriage_return_stays_inside_its_cell(tmp_path):
    names = ["a\rb", "c\nd", "e"]
    save_file(path := tmp_path / "table.csv", csv_text(pd.DataFrame({"name": names, "size": 1})))
    with path.open(newline="") as file:
        assert [*csv.reader(file)] == [["name", "size"], *([name, "1"] for name in names)]


@pytest.mark.parametrize("command", ["compare", "plan"])
def test_a_sweep_past_the_limit_is_refused(command, cli, saved):
    values = json.dumps([*range(1, 1001)])[1:-1]
    keys = ("cluster.seed", "training.sequence_length", "training.steps")
    run = cli(command, saved(scenario()), *(f"--vary={key}={values}" for key in keys))
    assert run.status == 2
    assert "1,000,000,000 runs, and the limit is 100,000" in run.err


def test_a_plans_own_axes_count_towards_the_limit(monkeypatch):
    monkeypatch.setattr(sweep, "MOST_POINTS", 500)
    with pytest.raises(zsim.ScenarioError, match="the limit is 500"):
        zsim.plan(scenario(), vary={"cluster.seed": range(100)})
