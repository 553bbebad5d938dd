"""Standard output and error that fail, and signs of life on the latter."""

import io
import json
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
from support import scenario

from zsim.io import progress

needs_dev_full = pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
COMMANDS = [["--help"], ["--version"], ["schema"], ["run", "run.yaml"]]


@pytest.fixture
def with_stream(cli, saved, tmp_path, monkeypatch):
    def run(name, stream, *arguments, data=None):
        monkeypatch.chdir(saved(data or scenario()).parent)
        with monkeypatch.context() as patch:
            patch.setattr(sys, name, stream)
            return cli(*arguments)

    return run


@needs_dev_full
@pytest.mark.parametrize("command", COMMANDS)
def test_a_full_disk_is_named(command, with_stream):
    with Path("/dev/full").open("w") as full:
        run = with_stream("stdout", full, *command)
    assert run.status == 2
    assert run.err.endswith("cannot write to standard output: No space left on device\n")


@pytest.mark.parametrize("command", COMMANDS)
def test_a_closed_stream_is_named(command, with_stream):
    run = with_stream("stdout", None, *command)
    assert (run.status, run.err) == (2, "error: cannot write to standard output: it is closed\n")


@pytest.mark.parametrize("command", COMMANDS)
def test_a_closed_pipe_is_not_a_failed_check(command, with_stream):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe:
        run = with_stream("stdout", pipe, *command)
    assert (run.status, run.err) == (141, "")


@needs_dev_full
@pytest.mark.parametrize("closed", [True, False])
def test_lost_warnings_change_neither_result_nor_status(closed, with_stream):
    with Path("/dev/full").open("w", buffering=1) as full:
        stream = None if closed else full
        run = with_stream("stderr", stream, "partition", "run.yaml", "--json", "--export", "m.json")
        assert (run.status, [*json.loads(run.out)]) == (0, ["partitions"])
        assert with_stream("stderr", stream, "run", "missing.yaml")[:2] == (2, "")


def test_a_name_outside_the_encoding_is_spelt_out(with_stream):
    stream = io.TextIOWrapper(io.BytesIO(), encoding="cp1252")
    data = scenario({"params": [{"name": "模型", "shape": [9]}]}, sharding="torch-zero")
    assert with_stream("stdout", stream, "run", "run.yaml", "--details", data=data).status == 0
    assert rb"\u6a21\u578b" in stream.buffer.getvalue()


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("kind", [io.StringIO, Terminal])
def test_slow_work_shows_how_far_it_is(kind, monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream := kind())
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setenv("TERM", "xterm")
    expected, deadline = "planning, tracing 25%", time.monotonic() + 30
    with (
        progress.showing(),
        progress.working("planning"),
        progress.tracking("abcd", "tracing") as letters,
    ):
        assert [next(letters), next(letters)] == ["a", "b"]
        while expected not in stream.getvalue() and time.monotonic() < deadline:
            time.sleep(0.02)
    assert expected in stream.getvalue()


def test_quick_work_shows_nothing_even_when_it_fails(capsys):
    with suppress(ValueError), progress.showing(), progress.working("planning"):
        raise ValueError
    assert capsys.readouterr() == ("", "")


def test_a_dumb_terminal_gets_plain_lines(monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream := Terminal())
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setenv("TERM", "dumb")
    deadline = time.monotonic() + 30
    with progress.showing(), progress.working("planning"):
        while not stream.getvalue() and time.monotonic() < deadline:
            time.sleep(0.02)
    assert stream.getvalue().endswith(" s: planning\n")
    assert "\x1b" not in stream.getvalue()
