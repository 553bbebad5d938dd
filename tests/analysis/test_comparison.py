"""A comparison says why its runs differ, and only what it has simulated."""

import json
import math

import pytest
from support import SCENARIOS, inventory, scenario

import zsim
from zsim.analysis import sweep

FRAMEWORKS = SCENARIOS / "frameworks.yaml"
RIVALS = {"sharding.framework": ["deepspeed", "megatron"]}
SAVES = scenario(
    inventory(*[(1000, 1000)] * 4),
    cluster={"storage": {"bandwidth": "1 MB/s"}, "price": 2},
    sharding="fsdp",
    training={"activation_memory": 0},
    checkpoint={"time_between_failures": 7200, "restart_time": 100},
)
SAVE_SECONDS = 12 * 4e6 / 1e6


def compare(job, **options):
    return zsim.compare(job, jobs=1, **options)


def test_a_lead_that_rests_on_assumed_kernels_is_simulated_without_them(monkeypatch):
    fused = {"sharding.framework": "deepspeed", "training.kernels": "fused"}
    speed = zsim.simulate(zsim.load(FRAMEWORKS, fused)).to_dict(advice=False)["tokens_per_second"]
    simulated, real = [], sweep.simulate
    monkeypatch.setattr(sweep, "simulate", lambda job: simulated.append(job) or real(job))
    runs = compare(FRAMEWORKS, vary=RIVALS)
    assert [each["training.kernels"] for each in runs.assumed] == ["eager", "fused"]
    assert "training.attention" not in runs.assumed[0]
    assert runs.rematch[0]["settings"] == {"training.kernels": "fused"}
    assert runs.rematch[0]["tokens_per_second"] == speed
    assert f"=fused too, deepspeed reaches {speed:,.0f} tokens/s" in runs.attrs["answer"]
    assert (runs.attrs["best"], runs.rematch[1]) == (1, None)
    assert len(simulated) <= 2 + 6


def test_a_stated_value_is_neither_called_assumed_nor_changed():
    runs = compare(zsim.load(FRAMEWORKS, {"training.kernels": "eager"}), vary=RIVALS)
    assert "training.kernels" not in json.dumps([runs.attrs, list(runs.rematch)])


def test_a_value_that_one_run_states_and_another_assumes_is_named():
    runs = compare(scenario(), vary={"training.kernels": [None, "fused"]})
    assert list(runs.assumed) == [{"training.kernels": "eager"}, {}]
    assert list(runs.rematch) == [None, None]


def test_the_tensor_that_overloads_a_rank_is_named():
    job = scenario(inventory(100, 900, 100, 100), sharding={"stage": 1})
    runs = compare(job, vary={"sharding.partition": ["greedy", "slice"]})
    assert runs.heaviest_tensor[0] == "p1.weight"
    assert runs.heaviest_tensor_load[0] == 900 / (1200 / 4)
    assert runs.heaviest_tensor.isna()[1]
    assert "Under greedy, p1.weight overloads the busiest rank" in runs.attrs["answer"]


def test_a_tensor_below_the_mean_share_is_not_blamed():
    job = scenario(inventory(200, 100, 150, 100), 2, sharding={"stage": 1})
    said = compare(job, vary={"sharding.partition": ["round-robin", "slice"]}).attrs
    assert "overloads" not in said["answer"]
    assert f"{350 / 275:.2f} x the mean, {200 / 350:.0%} of it in p0" in said["findings"]["balance"]


def test_the_headline_names_the_job_and_counts_failures():
    job = scenario("gpt2", cluster={"device": "a100-40gb"})
    said = compare(job, vary={"cluster.ranks": [2, 0, 4]}).attrs["answer"]
    assert said.startswith("fits: of 3 runs of gpt2 on 2 to 4 x a100-40gb, 2 fit and 1 failed.")


def test_the_table_sets_strategies_side_by_side_on_each_cluster(cli, saved):
    axes = "--vary", "sharding.partition=greedy,slice", "--vary", "cluster.ranks=2,4"
    shown = cli("compare", "--details", saved(scenario()), *axes, "--jobs", 1).out.split("\n\n")[1]
    labels = [line.partition("fits")[0].split() for line in shown.splitlines()[1:]]
    assert labels == [["2", "greedy"], ["slice"], ["4", "greedy"], ["slice"]]


@pytest.mark.parametrize("tokens", [None, 1e12])
def test_checkpoints_are_ranked_by_what_is_left_after_failures(tokens):
    intervals = [60, 900, 9000]
    job = zsim.load(SAVES, {"training.tokens": tokens})
    runs = compare(job, vary={"checkpoint.interval": intervals})
    # Daly's equation 20, with a restart that reads the checkpoint back.
    restarts = 7200 * math.exp((100 + SAVE_SECONDS) / 7200)
    goodputs = [each / restarts / math.expm1((each + SAVE_SECONDS) / 7200) for each in intervals]
    net = runs.net_tokens_per_second / runs.tokens_per_second
    assert list(net) == pytest.approx(goodputs, rel=1e-3)
    assert (runs.attrs["best"], runs.attrs["ties"]) == (1, [])
    assert ("cost" in runs) == bool(tokens)


def test_a_shorter_step_loses_to_a_cheaper_save():
    quick = zsim.load(SAVES, {"training.tokens": 1e12, "checkpoint.interval": 10})
    slow = quick.replace({"cluster.stragglers": {0: 1.5}, "checkpoint.interval": 900})
    runs = zsim.compare(quick, slow, jobs=1)
    assert runs.tokens_per_second[0] > runs.tokens_per_second[1]
    assert runs.attrs["best"] == 1


def test_a_resume_that_does_not_fit_is_counted_without_tokens_too():
    small = {"sharding": "ddp", "cluster.host_memory": "100 MB", "cluster.host_reserve": 0}
    job = zsim.load(SAVES, small)
    assert zsim.simulate(job).verdict == "fits"
    runs = compare(job, vary={"checkpoint.resume": [None, "device"]})
    assert list(runs.verdict) == ["out-of-memory", "fits"]
    assert "1 fits and 1 runs out of memory in the resume" in runs.attrs["answer"]
