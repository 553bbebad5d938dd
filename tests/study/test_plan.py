import json

import pytest
from support import scenario

import zsim
from zsim.study import sweep

MODEL = {"layers": 4, "hidden": 2048, "heads": 16, "vocab": 8000}
SMALL_SPACE = {
    "sharding.framework": ["fsdp", "torch-zero", "deepspeed"],
    "bucket_size": ["50 MiB"],
    "sharding.stage": [1, 3],
}


def job(memory, ranks=4, **cluster):
    device = {"memory": f"{memory} GiB", "reserve": 0}
    return scenario(MODEL, ranks, {"device": device} | cluster, training={"accumulation": 6})


@pytest.mark.parametrize("memory", [2, 3.5, 6])
def test_the_search_finds_the_exhaustive_winner(memory):
    quick, full = (
        zsim.plan(job(memory), vary=SMALL_SPACE, exhaustive=e, jobs=1) for e in (False, True)
    )
    assert len(quick) < len(full)
    assert quick.verdict[0] == "fits"
    assert quick.step_time[0] == full.query("verdict == 'fits'").step_time.min()
    assert set(quick.eval("ranks * micro_batch * accumulation")) == {24}
    assert zsim.simulate(quick.scenario[0]).step_time == quick.step_time[0]


def test_the_winner_is_written_as_a_scenario_and_a_ds_config(cli, saved, tmp_path):
    saved({"params": [{"name": "layers.0.w", "shape": [4096, 4096]}]}, "model.json")
    path = saved(scenario("model.json", training={"activation_memory": 0}, sharding="deepspeed"))
    run = cli(
        "plan",
        path,
        "--pin",
        "sharding.framework",
        "--price",
        2,
        "--json",
        "--out",
        tmp_path / "out",
        "--jobs",
        1,
    )
    runs = json.loads(run.out)["runs"]
    assert {row["framework"] for row in runs} == {"deepspeed"}
    assert runs == sorted(runs, key=lambda row: round(row["step_time"], 9))
    assert runs[0]["cost_per_step"] == pytest.approx(2 * 4 * runs[0]["step_time"] / 3600)
    assert zsim.simulate(tmp_path / "out/plan.yaml").step_time == runs[0]["step_time"]
    launched = zsim.load(path, {"sharding.options": "out/ds_config.json"})
    assert zsim.simulate(launched).step_time == runs[0]["step_time"]


def test_another_way_to_save_is_tried_when_the_save_fails():
    vary = {
        "sharding.framework": ["torch-zero"],
        "checkpoint.mode": ["consolidated", "sharded"],
        "training.micro_batch": [1],
    }
    assert zsim.plan(job(20, host_memory="4 GiB"), vary=vary, jobs=1).checkpoint[0] == "sharded"


def test_the_fewest_ranks_that_fit():
    vary = {
        "sharding.framework": ["fsdp"],
        "training.micro_batch": [1],
        "training.recompute": ["full"],
    }
    ranks = zsim.plan(job(2, 8), vary=vary, fewest=True, jobs=1).ranks[0]
    verdicts = [
        zsim.plan(job(2, n), vary=vary, global_batch=48, jobs=1).verdict[0]
        for n in (1, 2, 3, 4, 6, 8)
        if n <= ranks
    ]
    assert len(verdicts) > 1
    assert [verdict == "fits" for verdict in verdicts] == [False] * (len(verdicts) - 1) + [True]


def test_if_nothing_fits_the_nearest_miss_is_explained(cli, saved, tmp_path):
    run = cli(
        "plan",
        saved(job(0.5)),
        "--vary",
        "sharding.framework=ddp,fsdp",
        "--jobs",
        1,
        "--out",
        tmp_path / "out",
    )
    assert run.out.startswith("out-of-memory: no plan fits. The nearest is fsdp")
    assert "too much" in " ".join(run.out.split())
    assert not (tmp_path / "out/plan.yaml").exists()


def test_the_scenarios_own_options_compete_on_every_axis():
    offloaded = job(1.9, 1) | {
        "sharding": {"framework": "fsdp", "options": {"offload_policy": "cpu"}}
    }
    plans = zsim.plan(
        offloaded, pin="sharding.framework", vary={"training.micro_batch": [1]}, jobs=1
    )
    assert list(plans.query("verdict == 'fits'").variant.unique()) == ["as given"]


def test_a_ds_config_keeps_its_other_keys_and_gives_up_its_batch(cli, saved, tmp_path):
    kept = {
        "optimizer": {"type": "Adam", "params": {"lr": 0.1}},
        "fp16": {"enabled": True, "hysteresis": 2},
    }
    saved(kept | {"train_batch_size": 8, "zero_optimization": {"stage": 1}}, "ds.json")
    path = saved(scenario(sharding={"framework": "deepspeed", "options": "ds.json"}))
    run = cli(
        "plan",
        path,
        "--pin",
        "sharding.framework",
        "--global-batch",
        16,
        "--out",
        tmp_path,
        "--jobs",
        1,
        "--json",
    )
    assert json.loads(run.out)["refused"] == []
    written = json.loads((tmp_path / "ds_config.json").read_text())
    assert (kept | {"train_batch_size": 16}).items() <= written.items()


def test_muon_is_planned_where_matrices_stay_whole():
    plans = zsim.plan(scenario(optimizer="muon"), vary={"training.recompute": ["none"]}, jobs=1)
    assert set(plans.framework) == {"ddp", "torch-zero", "megatron"}


@pytest.mark.parametrize(
    ("vary", "message"),
    [
        ({"training.micro_batch": [1, 4]}, "4 does not divide"),
        ({"sharding.stage": ["2", 3], "sharding.framework": ["fsdp"]}, "offers 2"),
        ({"training.micro_batch": 2}, "expected a list"),
    ],
)
def test_a_value_that_no_plan_can_have_is_refused(vary, message):
    with pytest.raises(zsim.ScenarioError, match=message):
        zsim.plan(job(8), vary=vary)


def test_ctrl_c_during_the_probes_still_gives_a_plan(cli, saved, monkeypatch):
    calls = []

    def simulate(point, real=sweep.simulate):
        calls.append(point)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return real(point)

    monkeypatch.setattr(sweep, "simulate", simulate)
    run = cli("plan", saved(job(80)), "--vary", "training.micro_batch=1", "--jobs", 1, "--json")
    assert run.status == 130
    assert [row["accumulation"] for row in json.loads(run.out)["runs"]] == [6]
