"""Failures that people reported around checkpoints."""

import json
import math

import pytest
from support import SCENARIOS, inventory, scenario

import zsim
from zsim.analysis.goodput import Risk

LLAMA = 8_030_261_248


def phases_of(data, **options):
    return {phase["phase"]: phase for phase in zsim.checkpoint(data, **options)["phases"]}


def test_training_fits_and_consolidation_does_not():
    """pytorch #68181 and fairscale #937."""
    sharding = {"framework": "torch-zero", "options": {"gradient_as_bucket_view": True}}
    data = scenario(
        inventory(*[10**9] * 4),
        4,
        {"device": {"memory": "50 GiB"}},
        sharding=sharding,
        training={"activation_memory": 0},
    )
    ranks, shard = zsim.simulate(data).ranks, 8 * 10**9
    extra = ranks.checkpoint_peak_bytes - ranks.resting_bytes
    assert extra.min() == 2 * shard
    assert extra[0] < 4 * shard <= ranks.checkpoint_host_peak_bytes[0]
    phases = phases_of(data | {"checkpoint": {"resume": "none"}})
    assert (phases["training"]["verdict"], phases["save"]["verdict"]) == ("fits", "out-of-memory")


def test_the_shipped_failure_names_node_phase_allocation_and_a_fix_that_works(cli):
    path = SCENARIOS / "save-runs-out.yaml"
    run = cli("run", path, "--check")
    assert run.status == 1
    assert run.out.startswith("out-of-memory: node 0 peaks")
    # ZeroRedundancyOptimizer's state_dict() raises until it is consolidated: it has no other save.
    flags = (
        "--set sharding.framework=fsdp --set sharding.options=null --set checkpoint.mode=sharded"
    )
    said = " ".join(run.out.split())
    assert all(words in said for words in ("in save", "consolidation buffers", flags))
    assert cli("run", path, "--check", *flags.split()).status == 0


def test_only_rank_zero_calls_save(cli, saved):
    """declare-lab/nora #8."""
    run = cli(
        "run", saved(scenario(sharding="fsdp", checkpoint={"mode": "consolidated", "callers": [0]}))
    )
    assert (run.status, run.out) == (1, "")
    assert (
        "deadlock in all_gather 'state': it is called on rank 0 and never on ranks 1-3" in run.err
    )


def test_under_ddp_rank_zero_may_save_alone():
    assert zsim.simulate(scenario(sharding="ddp", checkpoint={"callers": [0]})).verdict == "fits"


def test_the_save_outlasts_the_timeout_and_more_ranks_do_not_help():
    """accelerate #4105."""

    def data(ranks):
        cluster = {"storage": {"rank_bandwidth": "100 MB/s"}}
        return scenario(
            "llama-3-8b", ranks, cluster, sharding="fsdp", checkpoint={"mode": "consolidated"}
        )

    few, many = (zsim.checkpoint(data(ranks))["stall"] for ranks in (8, 64))
    assert few["write"] == many["write"] == pytest.approx(12 * LLAMA / 1e8)
    assert few["total"] == pytest.approx(few["serialize"] + few["transfer"] + few["write"])
    assert few["timeout"] < few["total"] <= many["total"]
    assert "time out after 10 min" in zsim.simulate(data(8)).to_dict(advice=False)["warnings"][0]


def test_saving_works_and_resuming_is_killed():
    """transformers #17258. Each of a node's 8 ranks loads its 12P / 8, and all 2P of weights."""
    data = scenario(
        "llama-3-8b", 8, {"host_memory": "200 GB"}, sharding={"framework": "deepspeed", "stage": 2}
    )
    phases = phases_of(data)
    assert (phases["save"]["verdict"], phases["resume"]["verdict"]) == ("fits", "out-of-memory")
    assert phases["resume"]["host"]["peak_bytes"] == (12 + 8 * 2) * LLAMA
    direct = phases_of(data | {"checkpoint": {"resume": "device"}})["resume"]
    assert direct["host"]["peak_bytes"] == 0
    assert direct["device"]["peak_bytes"] > phases["resume"]["device"]["peak_bytes"]


@pytest.mark.parametrize(
    ("start", "gigabytes"), [("every-rank", 2240), ("one-rank", 280), ("meta", 0)]
)
def test_every_rank_loads_the_model(start, gigabytes):
    """Hugging Face's blog on RAM-efficient FSDP."""
    data = scenario({"parameters": 70e9}, 64, sharding="fsdp", checkpoint={"start": start})
    assert phases_of(data)["init"]["host"]["peak_bytes"] == gigabytes * 10**9


def test_without_zero_init_each_device_first_holds_the_whole_model():
    sharding = {"framework": "deepspeed", "stage": 3}
    data = scenario({"parameters": 70e9}, 64, sharding=sharding)
    whole = phases_of(data | {"checkpoint": {"start": "every-device"}})["init"]
    assert (whole["device"]["peak_bytes"], whole["verdict"]) == (140 * 10**9, "out-of-memory")
    assert phases_of(data)["init"]["verdict"] == "fits"


@pytest.mark.parametrize(("stage", "copies"), [(1, 1), (2, 2), (3, 1)])
def test_deepspeed_saves_frozen_tensors_unless_told_not_to(stage, copies):
    """`_save_checkpoint` has them in `module` below stage 3, and as fragments from stage 2 on."""
    sharding = {"framework": "deepspeed", "stage": stage}
    data = scenario(inventory(100, 40, frozen=[0]), 2, sharding=sharding)
    assert sum(zsim.checkpoint(data)["files"]["frozen_bytes"]) == 100 * 2 * copies
    excluded = data | {"checkpoint": {"exclude_frozen_parameters": True}}
    assert sum(zsim.checkpoint(excluded)["files"]["frozen_bytes"]) == 0


def test_saved_on_32_and_resumed_on_128():
    """DeepSpeed #3810 and #2898."""
    model = inventory(128 * 10)
    moved = zsim.checkpoint(scenario(model, 32), resume_on=128)["reshard"]
    assert moved["allowed"]
    assert [(m["old_rank"], m["new_rank"], m["stop"] - m["start"]) for m in moved["moves"]] == [
        (r // 4, r, 10) for r in range(128)
    ]
    assert set(moved["read_bytes"]) == {40 * 12 + 1280 * 2}  # An old shard is read whole.
    bound = zsim.checkpoint(scenario(model, 32, sharding="deepspeed"), resume_on=128)["reshard"]
    assert not bound["allowed"]
    assert "ds_to_universal" in bound["obstacle"]


def test_rank_zeros_file_lacks_most_of_muons_momentum(cli, saved):
    """KellerJordan/Muon #46."""
    partition = {"strategy": "sorted-round-robin", "groups": {"adam": "replicated"}}
    path = saved(
        scenario(
            "llama-3-8b",
            8,
            optimizer="muon",
            sharding={"partition": partition},
            checkpoint={"only_target": True},
        )
    )
    run = cli("checkpoint", "--details", path)
    assert "group muon keeps 28 of 224 tensors; group adam keeps 67 of 67" in run.out
    assert "incomplete" in run.err
    assert len(json.loads(cli("checkpoint", path, "--json").out)["missing"]) == 224 - 28


def test_how_often_to_save():
    """BLOOM-176B, in stas00/ml-engineering."""
    observed = {"stall": "40 s", "interval": "3 h", "time_between_failures": "7.5 h"}
    intervals = zsim.checkpoint(scenario(checkpoint=observed))["intervals"]
    assert round(intervals["best"]["interval"] / 60, 1) == 24.5
    assert round(intervals["stated"]["share_saving"] * 100, 2) == 0.37


@pytest.mark.parametrize("interval", [300, 1500, 9000])
def test_simulated_failures_agree_with_daly(interval):
    stall, restart, mean = 40, 600, 27_000
    wall_time = mean * math.exp(restart / mean) * (math.exp((interval + stall) / mean) - 1)
    risk = Risk(stall, restart, mean)
    assert risk.expected_goodput(interval) == pytest.approx(interval / wall_time)
    assert 1 - risk.simulated_goodput(interval) == pytest.approx(1 - interval / wall_time, rel=0.05)
    assert risk.simulated_goodput(interval) <= risk.simulated_goodput(risk.best_interval) + 0.001


def test_an_async_save_writes_behind_the_steps_and_holds_its_staging():
    pinned = {"mode": "async", "staging": "pinned"}
    result = zsim.simulate(scenario("llama-3-8b", 8, sharding="fsdp", checkpoint=pinned))
    assert any("No measurement supports" in note for note in result.to_dict(advice=False)["notes"])
    spans = result.timeline.query("rank == 0")
    write, following = spans.query("name == 'write'").iloc[0], spans.query("step == 4")
    assert write.start <= following.start.min() < following.end.max() < write.end
    assert result.to_dict(advice=False)["save_time"] < (write.end - write.start) / 10
    staged = result.memory.query("rank == 0 and phase == 'backward' and space == 'host'")
    assert staged.bytes.sum() == 12 * LLAMA / 8


def test_pytorchs_default_staging_takes_seconds():
    """Its blog measured 6.3 s for 7B. The rate was set from that, so this is no check of it."""
    sharding = {"framework": "fsdp", "shard_group": 8}
    data = scenario("llama-2-7b", 16, sharding=sharding, checkpoint={"mode": "async"})
    figures = zsim.simulate(data).to_dict(advice=False)
    assert figures["save_time"] == pytest.approx(6.3, rel=0.02)
    assert any("rough figure" in note for note in figures["notes"])


@pytest.mark.parametrize(
    ("mode", "copies"),
    [
        ("dp_reshardable", 0),
        ("dp_zero_gather_scatter", 1),
        ("fully_reshardable", 8),
        ("fully_reshardable_mem_efficient", 1),
    ],
)
def test_how_many_hosts_hold_megatrons_whole_state(mode, copies):
    ranks = zsim.simulate(
        scenario("llama-3-8b", 8, sharding="megatron", checkpoint={"mode": mode})
    ).ranks
    assert (ranks.checkpoint_host_peak_bytes >= 12 * LLAMA).sum() == copies


@pytest.mark.parametrize(
    ("stage", "way", "size"),
    [(3, "gather", 2 * LLAMA), (2, "offline", 4 * LLAMA), (3, "offline", 5e9)],
)
def test_deepspeed_exports(stage, way, size):
    zero = {"stage": stage, "stage3_gather_16bit_weights_on_model_save": True}
    sharding = {
        "framework": "deepspeed",
        "options": {"zero_optimization": zero, "bf16": {"enabled": True}},
    }
    data = scenario("llama-3-8b", 8, sharding=sharding, checkpoint={"export": way})
    assert phases_of(data)["export"]["host"]["peak_bytes"] == size


def test_frozen_weights_have_their_own_line():
    files = zsim.checkpoint(scenario(inventory(100, 40, frozen=[0]), 2))["files"]
    assert {line: sum(sizes) for line, sizes in files.items()} == {
        "optimizer_bytes": 480,
        "weights_bytes": 80,
        "frozen_bytes": 200,
    }
