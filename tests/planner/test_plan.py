import json
import math
import random

import pytest
from support import scenario

import zsim
from zsim.analysis import sweep
from zsim.planner.bounds import Bounds
from zsim.planner.question import Question, spaces_of

MODEL = {"layers": 4, "hidden": 2048, "heads": 16, "vocab": 8000}
SMALL_SPACE = {
    "sharding.framework": ["fsdp", "torch-zero", "deepspeed"],
    "bucket_size": ["50 MiB"],
    "sharding.stage": [1, 3],
    "training.micro_batch": [1, 3],
    "training.loss": ["full"],
    "training.recompute": ["none", "full"],
    "parallel.pipeline": [1],
    "parallel.tensor": [1, 2],
}


def job(memory, ranks=4, **cluster):
    device = {"memory": f"{memory} GiB", "reserve": 0}
    return scenario(MODEL, ranks, {"device": device} | cluster, training={"accumulation": 6})


@pytest.mark.parametrize("memory", [2.5, 6])
def test_the_search_finds_the_exhaustive_winner(memory):
    quick, full = (
        zsim.plan(job(memory), vary=SMALL_SPACE, exhaustive=e, jobs=1) for e in (False, True)
    )
    assert len(quick) < len(full)
    assert quick.verdict[0] == "fits"
    fastest = sorted(full.query("verdict == 'fits'").step_time)[:8]
    assert list(quick.step_time[: len(fastest)]) == pytest.approx(fastest, rel=1e-9)
    assert set(quick.eval("ranks / tensor * micro_batch * accumulation")) == {24}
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
    ranks = zsim.plan(job(2, 8), vary=vary, pin="offload", fewest=True, jobs=1).ranks[0]
    verdicts = [
        zsim.plan(job(2, n), vary=vary, pin="offload", global_batch=48, jobs=1).verdict[0]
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
        "--pin",
        "offload",
        "--pin",
        "parallel",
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
        offloaded,
        pin=["sharding.framework", "training.loss", "offload"],
        vary={"training.micro_batch": [1]},
        jobs=1,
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


def test_muon_is_planned_where_matrices_stay_whole_or_are_gathered():
    plans = zsim.plan(
        scenario(optimizer="muon"),
        vary={"training.recompute": ["none"], "training.loss": ["full"]},
        pin="parallel",
        exhaustive=True,
        jobs=1,
    )
    assert set(plans.framework) == {"ddp", "torch-zero", "megatron", "fsdp", "deepspeed"}


@pytest.mark.parametrize(
    ("vary", "message"),
    [
        ({"training.micro_batch": [1, 5]}, "5 does not divide"),
        ({"sharding.stage": ["2", 3], "sharding.framework": ["fsdp"]}, "offers 2"),
        ({"parallel.tensor": [1, 3]}, "can have 3"),
        ({"parallel.layers": [[2, 2]]}, "vary the degrees"),
        ({"training.micro_batch": 2}, "expected a list"),
    ],
)
def test_a_value_that_no_plan_can_have_is_refused(vary, message):
    with pytest.raises(zsim.ScenarioError, match=message):
        zsim.plan(job(8), vary=vary)


def test_ctrl_c_during_the_search_still_gives_a_plan(cli, saved, monkeypatch):
    calls = []

    def simulate(point, real=sweep.simulate):
        calls.append(point)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return real(point)

    monkeypatch.setattr(sweep, "simulate", simulate)
    run = cli("plan", saved(job(80)), "--vary", "training.micro_batch=1", "--jobs", 1, "--json")
    assert run.status == 130
    assert len(json.loads(run.out)["runs"]) == 3


LONG = {"sequence_length": 4096}
MESHES = {
    "dense": scenario(MODEL | {"layers": 8}, 16, training=LONG | {"accumulation": 2}),
    "experts": scenario(
        MODEL | {"experts": 4, "experts_per_token": 2, "tied_embeddings": True},
        8,
        training=LONG | {"accumulation": 2},
    ),
    "stated": scenario(
        MODEL,
        4,
        {"device": "rtx3090", "stragglers": {1: 0.5}},
        training={"sequence_length": 256, "accumulation": 4, "precision": "bf16-autocast"},
        sharding={"framework": "fsdp", "options": {"requires_gradient_sync": False}},
    ),
}


def test_a_plan_that_offloads_megatrons_optimizer_is_not_under_its_bounds():
    sharding = {"framework": "megatron", "options": {"optimizer_cpu_offload": True}}
    data = scenario(MODEL, 2, training={"sequence_length": 8}, sharding=sharding)
    (space,) = spaces_of(zsim.load(data), Question())
    own = [f for f in space.groups if f.choice.framework == "megatron" and not f.is_given]
    for group in own[:3]:
        ((_, row),) = sweep.Runner(1).run([space.point(group, "none", None)])
        assert Bounds().of_plan(group, "none").peak_bytes <= row["peak_bytes"] + 1
    assert own


@pytest.mark.parametrize("name", MESHES)
def test_no_plan_comes_in_under_its_bounds(name):
    (space,), bounds = spaces_of(zsim.load(MESHES[name]), Question()), Bounds()
    plans = [(group, each) for group in space.groups for each in space.recomputations(group)]
    points = {plan: space.point(*plan, None) for plan in random.Random(0).sample(plans, 14)}
    closest = 0
    for plan, (_, row) in zip(points, sweep.Runner(1).run([*points.values()]), strict=True):
        for bound in (bounds.of_group(plan[0]), bounds.of_plan(*plan)):
            assert bound.step_time <= row["step_time"] * (1 + 1e-9), row
            assert bound.peak_bytes <= row["peak_bytes"] + 1, row
            closest = max(closest, bound.peak_bytes / row["peak_bytes"])
    assert closest > 0.8


def test_on_a_mesh_the_winner_and_the_best_of_ones_own_framework_are_the_exhaustive_ones():
    data = job(3, ranks_per_node=2) | {"sharding": "fsdp"}
    data["training"] = LONG | {"accumulation": 1}
    vary = {
        "sharding.framework": ["fsdp", "megatron"],
        "training.micro_batch": [1],
        "training.recompute": ["none", "full"],
    }
    quick, full = (zsim.plan(data, vary=vary, exhaustive=e, jobs=1) for e in (False, True))
    assert all(full[axis].max() > 1 for axis in ("tensor", "pipeline", "context", "virtual_stages"))
    assert len(quick) < len(full) / 2
    for among in ("verdict == 'fits'", "verdict == 'fits' and own_framework"):
        assert quick.query(among).step_time.min() == full.query(among).step_time.min()
    assert set(full.query("own_framework").framework) == {"fsdp"}
    assert set(full.query("framework == 'megatron'").loss) == {"in-place"}


def test_the_cheapest_cluster_in_time_is_the_exhaustive_one():
    data = scenario(MODEL, 2, training={"accumulation": 4, "tokens": 2e10})
    asked = {
        "vary": {"sharding.framework": ["ddp"], "bucket_size": ["25 MiB"]},
        "pin": ["parallel", "training.recompute", "training.loss", "training.micro_batch"],
        "price": {"h100-80gb": 9, "a100-80gb": 1},
        "jobs": 1,
    }
    every = zsim.plan(data, days=1000, exhaustive=True, **asked)
    assert set(every.ranks) == {1, 2, 4, 8}
    assert (every.device[0], every.ranks[0]) == ("a100-80gb", 1)
    for days in (every.days.median(), every.days.min() * 1.01):
        plans = zsim.plan(data, days=days, **asked)
        assert plans.cost[0] == every[every.days <= days].cost.min()
    assert (plans.device[0], plans.ranks[0]) == ("h100-80gb", 8)
    late = zsim.plan(data, days=every.days.min() / 2, **asked)
    assert late.days[0] == every.days.min()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--days", 3], "training.tokens"),
        (["--price", "h200=3,a100-80gb=1"], "only under --days"),
        (["--price", "h200="], "--price"),
        (["--pick", 999, "--top", 1], "numbered 1 to"),
    ],
)
def test_a_question_that_cannot_be_answered_is_refused(cli, saved, flags, message):
    run = cli("plan", "--details", saved(scenario()), "--pin", "parallel", "--jobs", 1, *flags)
    assert run.status == 2
    assert message in run.err


def test_any_listed_plan_can_be_written_back(cli, saved, tmp_path):
    path = saved(job(80) | {"sharding": "deepspeed"})
    flags = ["--pin", "parallel", "--pin", "training.recompute", "--top", 2, "--jobs", 1]
    found = json.loads(cli("plan", path, *flags, "--json").out)
    own = found["best_in_own_framework"]
    number = found["runs"].index(own) + 1
    assert number > 1
    run = cli("plan", "--details", path, *flags, "--pick", number, "--out", tmp_path / "out")
    assert f"the best within deepspeed is plan {number}," in " ".join(run.out.split())
    assert zsim.simulate(tmp_path / "out/plan.yaml").step_time == own["step_time"]
    written = json.loads((tmp_path / "out/ds_config.json").read_text())
    assert written["zero_optimization"]["stage"] == own["stage"]


def test_a_whole_run_counts_its_saves_failures_and_restarts(cli, saved):
    stall, restart, interval, between = 60, 600, 1800, 7200
    data = scenario(
        MODEL,
        4,
        {"price": 2.5},
        training={"sequence_length": 1000, "tokens": 4e9},
        checkpoint={
            "stall": stall,
            "restart_time": restart,
            "resume": "none",
            "interval": interval,
            "time_between_failures": between,
        },
    )
    found = json.loads(cli("run", path := saved(data), "--json").out)
    # Daly, "A higher order estimate of the optimum checkpoint interval", equation 20.
    each = between * math.exp(restart / between) * (math.exp((interval + stall) / between) - 1)
    days_per_second = 1e6 / interval * each / 86400
    assert found["days"] == pytest.approx(found["step_time"] * days_per_second)
    assert found["gpu_hours"] == pytest.approx(found["days"] * 24 * 4)
    assert found["cost"] == pytest.approx(found["gpu_hours"] * 2.5)
    ends = [end * days_per_second * 24 * 4 * 2.5 for end in found["step_time_range"]]
    assert found["cost_range"] == pytest.approx(ends)
    screen = " ".join(cli("run", "--details", path).out.split())
    assert "1,000,000 steps take" in screen
    assert "loading the checkpoint is not counted" in screen
    assert "days" not in json.loads(cli("run", saved(scenario()), "--json").out)


def test_a_dask_cluster_finds_the_same_plan():
    distributed = pytest.importorskip("distributed", reason="needs pip install 'zsim[cluster]'")
    asked = {"vary": {"sharding.framework": ["ddp"], "training.loss": ["full"]}}
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "processes": False}
    with distributed.LocalCluster(n_workers=1, protocol="tcp", **local) as cluster:
        remote = zsim.plan(scenario(), scheduler=cluster.scheduler_address, **asked)
        assert cluster.scheduler.n_tasks == len(remote)
    assert remote.step_time[0] == zsim.plan(scenario(), jobs=1, **asked).step_time[0]
