"""What saves write, intervals in steps, reads from storage, the new job, and leaner saves."""

import json
import math
import subprocess
import sys

import pytest
from support import inventory, scenario

import zsim

SIZE = 12 * 4 * 10**6
"""A checkpoint's bytes: an fp32 weight and two moments for each element."""
WRITE = SIZE / 1e6
FAILURES, RESTART, DAY = 7200, 100, 86400


def job(sharding="fsdp", storage=None, **checkpoint):
    return scenario(
        inventory(*[(1000, 1000)] * 4),
        4,
        {"storage": {"bandwidth": "1 MB/s"} | (storage or {})},
        sharding=sharding,
        training={"tokens": 1e13, "activation_memory": 0},
        checkpoint={"time_between_failures": FAILURES, "restart_time": RESTART} | checkpoint,
    )


def seconds_per_save(interval, stall, restart):
    """Daly, "A higher order estimate of the optimum checkpoint interval", equation 20."""
    return FAILURES * math.exp(restart / FAILURES) * math.expm1((interval + stall) / FAILURES)


def text_of(run):
    return " ".join(run.out.split())


def phase(study, name):
    return next(row for row in study["phases"] if row["phase"] == name)


def test_a_day_writes_the_saves_that_finish_in_it(cli, saved):
    data = job(interval=900)
    expected = SIZE * DAY / seconds_per_save(900, WRITE, RESTART + WRITE)
    study = zsim.checkpoint(data)
    assert study["bytes_per_save"] == SIZE
    assert study["bytes_per_day"] == pytest.approx(expected, rel=1e-4)
    assert study["intervals"]["stated"]["bytes_per_day"] == study["bytes_per_day"]
    screen = text_of(cli("checkpoint", "--details", saved(data)))
    assert f"writes {expected / 2**30:.2f} GiB a day" in screen
    assert "Advice" not in screen


def test_gathered_weights_are_written_too():
    assert zsim.checkpoint(job(gather_on_save=True))["bytes_per_save"] == SIZE + 4 * 4 * 10**6


def test_advice_that_keeps_the_storage_busy_gets_a_practical_interval(cli, saved):
    data = job(mode="async", stall=0.25)  # Young's rule gives 60 s, and a write takes 48.
    study = zsim.checkpoint(data)
    best, practical = study["intervals"]["best"], study["intervals"]["practical"]
    assert best["share_writing_behind"] == pytest.approx(48 / 60.25, rel=1e-3)
    assert practical["interval"] == pytest.approx(480, rel=1e-3)
    assert study["goodput"] == best["goodput"]
    per_second = [seconds_per_save(s, 0.25, RESTART + 2 * WRITE) / s for s in (60, 480)]
    screen = text_of(cli("checkpoint", "--details", saved(data)))
    assert "45.78 MiB every 60 s keeps the storage writing 80% of the time" in screen
    assert f"makes the run {per_second[1] / per_second[0] - 1:.2%} longer" in screen
    assert "keeps the storage writing 80% of the time" in text_of(
        cli("run", "--details", saved(data))
    )

    setting = screen.split("--set '")[1].split("'")[0]
    followed = cli("run", saved(data), "--set", setting, "--json")
    assert json.loads(followed.out)["goodput"] == pytest.approx(practical["goodput"])
    assert "storage writing" not in text_of(cli("run", "--details", saved(data), "--set", setting))


@pytest.mark.parametrize(
    ("settings", "remark"),
    [
        ({"mode": "async", "stall": 20, "interval": "10 s"}, "shorter than the 48 s that a write"),
        ({"mode": "async", "stall": 20, "interval": "100 s"}, "storage writing 40% of the time"),
        ({"interval": "1 ns"}, "shorter than a step"),
        ({"interval": "1e10 steps", "time_between_failures": 1e12}, "ends before a save"),
    ],
)
def test_a_stated_interval_that_cannot_be_followed_is_remarked_on(settings, remark, cli, saved):
    screen = text_of(cli("checkpoint", "--details", saved(job(**settings))))
    assert remark in screen
    assert "practical" not in screen


@pytest.mark.parametrize("text", ["500000 steps", "5e5 Steps", "500,000steps"])
def test_an_interval_in_steps_is_that_many_step_times_in_every_function(text, saved):
    data = job(interval=text)
    run = zsim.simulate(saved(zsim.load(data).text(), "again.yaml"))
    interval = 500_000 * run.step_time
    study = zsim.checkpoint(data)
    assert study["intervals"]["stated"]["steps"] == 500_000
    found = [run.to_dict(advice=False)["goodput"], study["goodput"], *zsim.compare(data).goodput]
    expected = interval / seconds_per_save(interval, WRITE, RESTART + WRITE)
    assert found == pytest.approx([expected] * 3, rel=1e-3)


def test_steps_and_times_can_be_varied_together(cli, saved):
    run = cli("compare", saved(job()), "--vary", "checkpoint.interval=1 step,15 min", "--json")
    runs = {row["checkpoint.interval"]: row for row in json.loads(run.out)["runs"]}
    for name, interval in (("1 step", runs["1 step"]["step_time"]), ("15 min", 900)):
        expected = interval / seconds_per_save(interval, WRITE, RESTART + WRITE)
        assert runs[name]["goodput"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("0 steps", "greater than 0"),
        (-5, "greater than 0"),
        ("2.5 steps", "a whole number"),
        ("steps", "'500 steps'"),
        ("2 epochs", "'500 steps'"),
        ([500], "'500 steps'"),
    ],
)
def test_a_bad_interval_is_refused(text, cause):
    with pytest.raises(zsim.ScenarioError, match=f"checkpoint.interval.*{cause}"):
        zsim.load(job(interval=text))


@pytest.mark.parametrize("mode", ["sharded", "consolidated"])
def test_faster_reads_shorten_the_resume_and_leave_the_save(mode):
    study = zsim.checkpoint(job(storage={"read_bandwidth": "4 MB/s"}, mode=mode, interval=900))
    assert phase(study, "resume")["seconds"] == pytest.approx(WRITE / 4, rel=1e-2)
    assert phase(study, "save")["seconds"] == pytest.approx(WRITE, rel=1e-2)
    expected = 900 / seconds_per_save(900, WRITE, RESTART + WRITE / 4)
    assert study["goodput"] == pytest.approx(expected, rel=1e-4)


def test_a_job_on_other_ranks_reads_at_that_rate_too():
    moved = zsim.checkpoint(job(storage={"read_bandwidth": "4 MB/s"}), resume_on=8)["reshard"]
    # Two new ranks each read an old rank's chunk whole.
    assert moved["resume"]["seconds"] == pytest.approx(2 * WRITE / 4, rel=1e-2)


@pytest.mark.parametrize(
    ("ranks", "words"),
    [
        (
            2,
            "from 4 to 2 sequences, and so do the training's numbers; a training.accumulation of 2",
        ),
        (8, "from 4 to 8 sequences, and so do the training's numbers; no accumulation keeps it"),
        (4, "stays at 4 sequences"),
    ],
)
def test_the_new_job_has_its_own_step_and_global_batch(ranks, words, cli, saved):
    study = zsim.checkpoint(job(), resume_on=ranks)
    alone = zsim.simulate(zsim.load(job(), {"cluster.ranks": ranks}))
    assert study["reshard"]["step_time"] == alone.step_time
    assert (study["global_batch"], study["reshard"]["global_batch"]) == (4, ranks)
    screen = text_of(cli("checkpoint", "--details", saved(job()), "--resume-on", ranks))
    assert words in screen and "its step takes" in screen
    assert study["reshard"]["moves"][0]["tensor"] not in screen


def test_the_screen_of_a_reshard_needs_no_pandas(saved):
    command = ["-X", "importtime", "-m", "zsim", "checkpoint", saved(job()), "--resume-on", "2"]
    run = subprocess.run([sys.executable, *command], capture_output=True, text=True, check=True)
    assert "Reshard" in run.stdout
    assert "numpy" in run.stderr and "pandas" not in run.stderr


def short_of_host(sharding, megabytes, **checkpoint):
    data = job(sharding, resume="none", **checkpoint)
    data["cluster"] |= {"host_memory": f"{megabytes} MB", "host_reserve": 0}
    return data


def test_the_gather_is_dropped_where_it_overflows():
    # Four ranks each clone 8 MB of weights, while their own files go through in pieces.
    fix = zsim.simulate(short_of_host("deepspeed", 30, gather_on_save=True)).fix
    assert (fix["change"], fix["verdict"]) == ({"checkpoint.gather_on_save": False}, "fits")


def test_megatron_keeps_its_reshardable_format_where_one_host_copy_fits():
    # With one bucket a rank that gathers holds 24P + 12P/W, which is 108 MB.
    fix = zsim.simulate(short_of_host("megatron", 200, mode="fully_reshardable")).fix
    assert fix["change"] == {"checkpoint.mode": "fully_reshardable_mem_efficient"}
    fix = zsim.simulate(short_of_host("megatron", 90, mode="fully_reshardable")).fix
    assert fix["change"] == {"checkpoint.mode": "sharded"}


def test_a_fix_under_which_the_resume_fits_too_comes_first():
    data = short_of_host("megatron", 170, mode="fully_reshardable")
    data["checkpoint"]["resume"] = "host"  # Each of four ranks would load all 48 MB of state.
    fix = zsim.simulate(data).fix
    assert (fix["change"], fix["verdict"]) == ({"checkpoint.mode": "sharded"}, "fits")


def test_a_save_that_the_framework_lacks_is_never_its_fix_and_earns_a_note():
    fix = zsim.simulate(short_of_host("torch-zero", 90)).fix
    assert (fix["change"]["sharding.framework"], fix["verdict"]) == ("fsdp", "fits")
    for framework, is_noted in (("torch-zero", True), ("fsdp", False)):
        notes = zsim.simulate(job(framework, mode="sharded")).to_dict(advice=False)["notes"]
        assert any("no sharded save of its own" in note for note in notes) == is_noted
