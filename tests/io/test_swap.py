"""An output folder holds one whole run, whoever else writes and whatever ends the process."""

import itertools
import multiprocessing
import os
import signal
from pathlib import Path

import pytest
from measured import nccl_log
from support import scenario

from zsim.io.output_files import RECORD, save_file, save_folder

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
FORK = multiprocessing.get_context("fork")
OLD, NEW = {"a": "old", "b": "old", "gone": "old"}, {"a": "new", "b": "new", "c": "new"}


def texts(folder):
    return {path.name: path.read_text() for path in folder.iterdir() if path.name != RECORD}


def started(work, *arguments):
    process = FORK.Process(target=work, args=arguments, daemon=True)
    process.start()
    return process


def status_of(process):
    process.join(60)
    return process.exitcode


def save_with_a_hook(folder, contents, changes, hook):
    """Saves in a child process, and calls the hook after so many changes to the folder."""
    count = itertools.count(1)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may run under nohup.

    def hooked(real):
        def change(*arguments, **options):
            real(*arguments, **options)
            if next(count) == changes:
                hook()

        return change

    for name in ("write_bytes", "replace", "unlink"):
        setattr(Path, name, hooked(getattr(Path, name)))
    save_folder(folder, contents, "run")


def signalled(folder, changes, number):
    arguments = folder, NEW, changes, lambda: os.kill(os.getpid(), number)
    return status_of(started(save_with_a_hook, *arguments))


def test_a_second_writer_waits_for_the_first(tmp_path):
    halfway, go_on = FORK.Event(), FORK.Event()
    first = started(save_with_a_hook, tmp_path, OLD, 6, lambda: (halfway.set(), go_on.wait(60)))
    assert halfway.wait(60)
    second = started(save_folder, tmp_path, NEW, "run")
    second.join(0.3)
    assert second.is_alive()
    go_on.set()
    assert (status_of(first), status_of(second), texts(tmp_path)) == (0, 0, NEW)


def test_many_writers_leave_one_run(tmp_path):
    def write(name):
        for _ in range(10):
            save_folder(tmp_path, {"a": name, "b": name, name: name}, "run")

    assert [status_of(each) for each in [started(write, name) for name in "wxyz"]] == [0] * 4
    last = texts(tmp_path)["a"]
    assert texts(tmp_path) == {"a": last, "b": last, last: last}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
@pytest.mark.parametrize("changes", [1, 3, 7, 10, 15])
def test_a_signal_ends_the_process_once_the_folder_is_whole(changes, number, tmp_path):
    save_folder(tmp_path, OLD, "run")
    assert (signalled(tmp_path, changes, number), texts(tmp_path)) == (-number, NEW)


@pytest.mark.parametrize("changes", range(1, 25))
def test_the_next_writer_recovers_from_sigkill(changes, tmp_path):
    save_folder(tmp_path, OLD, "run")
    assert signalled(tmp_path, changes, signal.SIGKILL) == -signal.SIGKILL
    save_file(tmp_path / "other", "x")
    assert texts(tmp_path) in (OLD | {"other": "x"}, NEW | {"other": "x"})
    save_folder(tmp_path, {"a": "last"}, "run")
    assert texts(tmp_path) == {"a": "last", "other": "x"}


def test_recovery_keeps_what_was_edited_after_the_kill(tmp_path):
    save_folder(tmp_path, OLD, "run")
    signalled(tmp_path, 8, signal.SIGKILL)
    assert texts(tmp_path)["a"] == "new"
    (tmp_path / "a").write_text("edited")
    save_file(tmp_path / "other", "x")
    assert texts(tmp_path) == OLD | {"a": "edited", "other": "x"}


@pytest.mark.parametrize(
    "command",
    [
        "run run.yaml --json --out",
        "compare run.yaml --out",
        "checkpoint run.yaml --out",
        "calibrate nccl.log --out",
        "partition run.yaml --export",
        "init --model gpt2 --ranks 2 -o",
    ],
)
def test_the_answer_is_printed_though_nothing_can_be_written(command, cli, saved, monkeypatch):
    monkeypatch.chdir(saved(scenario(ranks=2)).parent)
    saved(nccl_log("new", sizes=[2**20, 2**26]), "nccl.log")
    run = cli(*command.split(), "run.yaml/out")
    assert run.status == 2
    assert "cannot write it" in run.err
    assert run.out == cli(*command.split(), "elsewhere").out != ""
