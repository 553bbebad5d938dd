"""One goodput for every command, and none where the checkpoint cannot resume."""

import json
import math

import pytest
from support import SCENARIOS, inventory, scenario

import zsim
from zsim.analysis.goodput import Risk

RATE = 1e6
"""Of the storage, in bytes a second. It is so slow that nothing else in a save counts."""
ELEMENTS = 4 * 10**6
WRITE = 12 * ELEMENTS / RATE
FAILURES, RESTART = 7200, 100
ONE_PLAN = {
    "pin": ["sharding.framework", "parallel", "training.micro_batch", "training.recompute"],
    "jobs": 1,
}


def job(sharding="fsdp", cluster=None, **checkpoint):
    return scenario(
        inventory(*[(1000, 1000)] * 4),
        4,
        {"storage": {"bandwidth": "1 MB/s"}} | (cluster or {}),
        sharding=sharding,
        training={"tokens": 1e12, "activation_memory": 0},
        checkpoint={"time_between_failures": FAILURES, "restart_time": RESTART} | checkpoint,
    )


def daly(interval, stall, restart, between=FAILURES):
    """Daly, "A higher order estimate of the optimum checkpoint interval", equation 20."""
    wall_time = between * math.exp(restart / between) * math.expm1((interval + stall) / between)
    return interval / wall_time


def text_of(run):
    return " ".join(run.out.split())


@pytest.mark.parametrize("mode", ["consolidated", "sharded", "async"])
@pytest.mark.parametrize("interval", [None, 900])
def test_every_function_gives_one_goodput_with_the_resume_in_it(mode, interval):
    data = job(mode=mode, **({"interval": interval} if interval else {}))
    study = zsim.checkpoint(data)
    (resume,) = (row["seconds"] for row in study["phases"] if row["phase"] == "resume")
    assert resume > 0.99 * WRITE
    chosen, stall = study["intervals"]["stated" if interval else "best"], study["stall"]
    lost = RESTART + resume + stall["background_write"]
    expected = daly(interval or chosen["interval"], stall["total"], lost)
    plans = zsim.plan(data, **ONE_PLAN)
    found = [
        chosen["goodput"],
        study["goodput"],
        zsim.simulate(data).to_dict(advice=False)["goodput"],
        zsim.compare(data, jobs=1).goodput[0],
    ]
    assert found == pytest.approx([expected] * 4, rel=1e-9)
    assert plans.goodput[0] == zsim.checkpoint(plans.scenario[0])["goodput"]


def test_every_screen_and_page_shows_that_goodput(cli, saved, tmp_path):
    path = saved(job(interval=900))
    goodput = daly(900, WRITE, RESTART + WRITE)
    assert f"goodput of {goodput:.2%}" in text_of(cli("checkpoint", "--details", path))
    pins = [word for key in ONE_PLAN["pin"] for word in ("--pin", key)]
    for command in (["run"], ["compare"], ["plan", "--jobs", 1, *pins]):
        out = tmp_path / command[0]
        shown = text_of(cli(*command, path, "--out", out)), (out / "report.html").read_text()
        assert all(f"goodput is {goodput:.2%}" in t or f"of {goodput:.2%}" in t for t in shown)
    written = json.loads((tmp_path / "run/summary.json").read_text())
    assert written["goodput"] == pytest.approx(goodput, rel=1e-4)


def test_only_a_whole_run_pays_to_simulate_its_resume():
    whole, step = zsim.simulate(job()), zsim.simulate(job() | {"training": {}})
    assert "resume" in set(whole.memory.phase) - set(step.memory.phase)
    assert whole.to_dict(advice=False)["assumptions"]["checkpoint.resume"] == "host"
    assert "checkpoint.resume" not in step.to_dict(advice=False)["assumptions"]


def test_a_failure_also_loses_the_write_that_was_under_way():
    study = zsim.checkpoint(job(mode="async", stall=0.01, interval=WRITE / 4))
    assert study["restart_time"] == pytest.approx(RESTART + 2 * WRITE, rel=1e-3)
    assert study["intervals"]["best"]["interval"] == pytest.approx(WRITE, rel=1e-3)
    assert study["intervals"]["stated"]["share_saving"] == pytest.approx(0.75, rel=1e-3)


def test_saves_are_at_least_a_step_apart():
    data = job(stall=1e-12, interval=1e-6)
    study, run = zsim.checkpoint(data), zsim.simulate(data)
    assert [each["interval"] for each in study["intervals"].values()] == [run.step_time] * 2
    assert run.to_dict(advice=False)["goodput"] == study["intervals"]["stated"]["goodput"]


def test_a_rank_fails_once_in_50_000_hours_unless_a_rate_is_stated():
    assert zsim.checkpoint(scenario(ranks=10))["time_between_failures"] == 5000 * 3600


def test_simulated_failures_follow_their_seed_and_lose_restarts_and_unsaved_work():
    risk = Risk(stall=300, restart=1800, time_between_failures=3600)
    assert risk.simulated_goodput(1200) == pytest.approx(daly(1200, 300, 1800, 3600), rel=0.05)
    assert risk.simulated_goodput(1200, 1) == risk.simulated_goodput(1200, 1)
    assert risk.simulated_goodput(1200, 1) != risk.simulated_goodput(1200, 2)


def test_of_runs_with_one_step_time_the_shortest_comes_first(cli, saved):
    modes = "checkpoint.mode=consolidated,sharded,async"
    found = json.loads(cli("compare", saved(job()), "--vary", modes, "--json").out)
    assert found["runs"][found["best"]]["checkpoint.mode"] == "async"


def small_host(size):
    return {"host_memory": f"{size} MB", "host_reserve": 0}


# The state is 48 MB, and gradients with their buckets at most 32. On a CPU, the staged copy's
# 48 MB more share one memory with these and the activations.
ONE_MEMORY = {"preset": "cpu", "memory": "1090 MB", "reserve": 0, "fragmentation": 0}
CROWDED = job("ddp", {"device": ONE_MEMORY}, mode="async") | {
    "training": {"tokens": 1e12, "activation_memory": "1000 MB"}
}
OFFLOAD_THAT_CANNOT_LOAD = {"optimizer_cpu_offload": True, "use_precision_aware_optimizer": False}
BROKEN = {
    "lacks optimizer state of 3 of 4 tensors": job("torch-zero", only_target=True),
    "they time out after 30 s": job(mode="consolidated", timeout="30 s"),
    "the save runs out of host memory": job(cluster=small_host(40)),
    "the resume runs out of host memory": job("ddp", small_host(100)),
    "a step after the save runs out of device memory": CROWDED,
    "ends in a KeyError": job({"framework": "megatron", "options": OFFLOAD_THAT_CANNOT_LOAD}),
}


@pytest.mark.parametrize("reason", BROKEN)
def test_a_checkpoint_that_cannot_resume_gets_no_interval_and_no_goodput(reason, cli, saved):
    data = BROKEN[reason]
    study = zsim.checkpoint(data)
    assert (study["intervals"], study["goodput"]) == ({}, None)
    (resume,) = (row["verdict"] for row in study["phases"] if row["phase"] == "resume")
    assert resume == ("out-of-memory" if "the resume" in reason else "impossible")
    for row in (study, zsim.simulate(data).to_dict(advice=False), zsim.compare(data).iloc[0]):
        assert reason in row["cannot_resume"]
        assert not any(row.get(key) for key in ("goodput", "days", "gpu_hours"))
    screen = text_of(cli("checkpoint", "--details", saved(data)))
    assert screen.startswith(f"cannot resume: {study['cannot_resume']}.")
    assert "goodput" not in screen + text_of(cli("run", "--details", saved(data)))


def test_every_command_opens_with_a_checkpoint_that_cannot_resume(cli, saved, tmp_path):
    path = saved(job("torch-zero", only_target=True))
    pins = [word for key in ONE_PLAN["pin"] for word in ("--pin", key)]
    for command in (["run"], ["compare"], ["plan", "--jobs", 1, *pins]):
        answer = cli(*command, path).out.split("\n\n")[0]
        assert "checkpoint cannot resume: it is incomplete" in " ".join(answer.split())
    assert cli("checkpoint", path, "--out", tmp_path / "out").status == 0
    assert {"missing.csv", "goodput.png"} & {p.name for p in (tmp_path / "out").iterdir()} == {
        "missing.csv"
    }


def test_a_job_that_never_reaches_its_save_says_that_first(cli, saved):
    screen = cli(
        "checkpoint",
        saved(job(cluster={"device": {"preset": "h200", "memory": "10 MB", "reserve": 0}})),
    ).out
    assert screen.startswith("out-of-memory")


def test_a_deadlocked_save_gives_no_figures():
    data = job(callers=[0])
    with pytest.raises(zsim.DeadlockError):
        zsim.checkpoint(data)
    runs = zsim.compare(data)
    assert "deadlock" in runs.error[0]
    assert "goodput" not in runs


def test_a_measured_stall_within_the_timeout_shows_that_the_save_works():
    study = zsim.checkpoint(job(mode="consolidated", timeout="30 s", stall=20))
    assert study["cannot_resume"] is None
    assert study["intervals"]["best"]["interval"] == pytest.approx(math.sqrt(2 * 20 * FAILURES))


def test_steps_that_the_staged_copy_crowds_out_are_fixed_by_another_save():
    assert zsim.checkpoint(CROWDED)["remedy"]["change"] == {"checkpoint.mode": "sharded"}


def test_a_run_that_can_resume_is_named_before_one_that_cannot(cli, saved):
    run = cli(
        "compare",
        "--details",
        saved(job("torch-zero")),
        "--vary",
        "checkpoint.only_target=true,false",
    )
    assert "that can resume is only_target false" in text_of(run)
    assert "ties" not in run.out


def test_a_plan_takes_a_save_that_does_not_time_out():
    cluster = {"storage": {"rank_bandwidth": "1 MB/s"}}
    plans = zsim.plan(job(cluster=cluster, mode="consolidated", timeout="30 s"), **ONE_PLAN)
    assert set(plans.checkpoint) == {"sharded"}
    assert plans.goodput.notna().all()


def test_a_move_that_the_format_forbids_is_said_first(cli, saved):
    path = saved(job("deepspeed"))
    assert cli("checkpoint", "--details", path, "--resume-on", 8).out.startswith(
        "cannot resume: the new job"
    )
    study = zsim.checkpoint(path, resume_on=8)
    assert study["reshard"]["resume"]["verdict"] == "impossible"
    assert study["goodput"] == zsim.checkpoint(path)["goodput"]


def test_a_timeout_that_rests_on_the_assumed_storage_is_only_a_warning():
    data = job(timeout="1 ms")  # 48 MB take 6 ms at four ranks' assumed 2 GB/s.
    del data["cluster"]["storage"]
    data["cluster"]["device"] = {"preset": "h200", "pcie_bandwidth": "1000 GB/s"}
    figures = zsim.simulate(data).to_dict(advice=False)
    assert figures["days"] and not figures["cannot_resume"]
    assert "At the assumed cluster.storage.bandwidth" in figures["warnings"][0]


def test_a_step_that_fails_after_a_resume_blames_the_resume_and_may_be_fixed_in_training():
    overrides = {"training.tokens": 1e9, "cluster.device.memory": "48 GiB"}
    result = zsim.simulate(zsim.load(SCENARIOS / "llama-3-8b-zero.yaml", overrides))
    assert "a step after the resume" in result.to_dict(advice=False)["cannot_resume"]
    assert result.fix["verdict"] == "fits"


def test_a_load_in_place_is_no_restart():
    sharding = "ddp"
    data = job(sharding, resume="in-place")
    peaks = {row["phase"]: row["device"]["peak_bytes"] for row in zsim.checkpoint(data)["phases"]}
    assert peaks["resume"] > peaks["training"]
    device = {"preset": "h200", "memory": peaks["resume"] - 1, "reserve": 0, "fragmentation": 0}
    figures = zsim.simulate(job(sharding, {"device": device}, resume="in-place")).to_dict()
    assert figures["verdict"] == "out-of-memory" and not figures["cannot_resume"]
    with pytest.raises(zsim.ScenarioError, match="host or device"):
        zsim.checkpoint(data, resume_on=8)


def test_no_measured_run_stands_behind_megatrons_offload():
    sharding = {"framework": "megatron", "options": {"optimizer_cpu_offload": True}}
    result = zsim.simulate(scenario(sharding=sharding))
    assert "with offload under megatron" in result.step_time_range_reason


def test_the_short_screen_gives_what_a_stated_interval_costs(cli):
    job = ("--model", "gpt2", "--ranks", "2", "--set", "checkpoint.interval=500 steps")
    screen = " ".join(cli("checkpoint", str(SCENARIOS / "gpt2-verify.yaml"), *job).out.split())
    assert "stated: every" in screen
    assert "(500 steps)" in screen
