"""An RL step's memory is the sum of what the tools hold, and its time is near published runs'."""

import json

import numpy as np
import pytest
from support import ROOT, SCENARIOS

import zsim
from zsim.hardware.presets import RL
from zsim.simulation.prepare import prepare

GIB, RANKS = 2**30, 4
LAYERS, HIDDEN, FFN, VOCAB = 4, 512, 1024, 8192
MODEL = {"layers": LAYERS, "hidden": HIDDEN, "heads": 8, "ffn": FFN, "vocab": VOCAB}
MODEL |= {"gated_mlp": True, "tied_embeddings": False}
BLOCK = 4 * HIDDEN**2 + 3 * HIDDEN * FFN + 2 * HIDDEN
PARAMETERS = LAYERS * BLOCK + 2 * VOCAB * HIDDEN + HIDDEN
SHARD = 4 * PARAMETERS // RANKS
"""Under FSDP these are a rank's bytes of fp32 weights, and of each moment."""
BUDGET = 2 * GIB
GRPO = {
    "model": {"source": MODEL, "reference": True},
    "cluster": {"ranks": RANKS, "device": {"preset": "h100-80gb", "memory": "8 GiB"}},
    "sharding": "fsdp",
    "training": {"micro_batch": 2},
    "rl": {
        "prompts": 8,
        "generations": 4,
        "prompt_lengths": {"mean": 32, "max": 32},
        "response_lengths": {"mean": 96, "max": 96},
        "engine": {"memory_fraction": 0.25},
    },
}


def grpo(**changes):
    """The small job with some keys changed; two underscores stand for a dot."""
    return zsim.load(GRPO).replace({k.replace("__", "."): v for k, v in changes.items()})


def peak(result, phase, space="device"):
    rows = result.memory
    return rows[(rows["rank"] == 0) & (rows.phase == phase) & (rows.space == space)].bytes.sum()


def synced(result):
    rows = result.collectives
    return rows[(rows.phase == "sync") & (rows.step == 3)]


@pytest.mark.parametrize(
    ("offload", "resting"),
    [([], 3.5), (["reference"], 3), (["optimizer"], 1.5), (["parameters"], 2)],
)
def test_generation_holds_the_budget_and_what_is_not_offloaded(offload, resting):
    result = zsim.simulate(grpo(rl__offload=offload))
    assert peak(result, "generate") == BUDGET + resting * SHARD
    assert peak(result, "generate", "host") == (3.5 - resting) * SHARD


def test_an_engine_that_stays_awake_adds_its_budget_to_every_pass():
    asleep, awake = (zsim.simulate(grpo(rl__engine__sleep=sleep)) for sleep in (True, False))
    for phase in ("log_probs", "forward", "backward", "update"):
        assert peak(awake, phase) - peak(asleep, phase) == BUDGET


def test_ms_swift_offloads_only_for_generation_and_verl_for_log_probs_too():
    both = ["parameters", "optimizer"]
    plain, verl = (zsim.simulate(grpo(rl__offload=states)) for states in ([], both))
    swift = zsim.simulate(grpo(rl__offload=both, rl__offload_for="generation"))
    assert peak(swift, "generate") == peak(verl, "generate") == BUDGET
    assert peak(swift, "log_probs") == peak(plain, "log_probs") > peak(verl, "log_probs")
    assert peak(plain, "backward") - peak(verl, "backward") == SHARD / 2  # The reference.
    moved = verl.rl_phases["update"] - plain.rl_phases["update"]
    pcie = prepare(grpo()).cluster.device.pcie_bandwidth
    assert moved == pytest.approx((2 * 3 + 0.5) * SHARD / pcie, rel=0.01)  # The reference leaves.


@pytest.mark.parametrize(("offload", "gathers"), [([], 1), (["reference"], LAYERS + 2)])
def test_trl_gathers_the_reference_whole_and_verl_by_blocks(offload, gathers):
    rows = zsim.simulate(grpo(rl__offload=offload)).collectives
    assert len(rows[(rows.step == 3) & (rows.name == "reference model")]) == 2 * gathers


@pytest.mark.parametrize(
    ("sync", "elements"),
    [
        ({"gather": "tensor"}, VOCAB * HIDDEN),
        ({"gather": "block"}, VOCAB * HIDDEN + HIDDEN),
        ({"gather": "model"}, PARAMETERS),
        ({"gather": "model", "parts": 2}, VOCAB * HIDDEN + 2 * BLOCK + HIDDEN),
    ],
)
def test_the_sync_holds_one_piece_and_moves_every_weight_once(sync, elements):
    result = zsim.simulate(grpo(rl__sync=sync | {"bucket": "1 MiB"}))
    assert peak(result, "sync") == 3.5 * SHARD + 2 * PARAMETERS + 4 * elements + 2**20
    assert synced(result).bytes.sum() == 4 * PARAMETERS
    assert set(synced(result).op) == {"all_gather"}


def test_whole_parameters_need_no_gather_and_adapters_travel_alone():
    assert synced(zsim.simulate(grpo(sharding="ddp"))).empty
    model = {"source": MODEL, "lora": {"rank": 8, "targets": ["q_proj"]}}
    result = zsim.simulate(grpo(model=model, rl__sync__gather="adapters"))
    assert synced(result).bytes.sum() == 4 * LAYERS * 2 * 8 * HIDDEN
    assert peak(result, "backward", "host") == 2 * (PARAMETERS + LAYERS * 2 * 8 * HIDDEN)


def test_on_a_mesh_the_sync_joins_tensor_ranks_and_stages():
    result = zsim.simulate(grpo(sharding="megatron", parallel={"tensor": 2, "pipeline": 2}))
    by_axis = synced(result).groupby(["axis", "op"]).bytes.sum()
    assert by_axis["pipeline", "broadcast"] == 2 * PARAMETERS
    assert by_axis["tensor", "all_gather"] == 2 * (2 * (BLOCK - 2 * HIDDEN) + VOCAB * HIDDEN)


def test_an_engine_apart_takes_ranks_and_no_memory_and_may_overlap():
    apart = {"cluster__ranks": 6, "rl__engine__ranks": 2}
    apart["cluster__intra_node"] = {"bandwidth": "1 GB/s", "ideal": True}
    result = zsim.simulate(grpo(**apart))
    assert len(result.ranks) == RANKS
    assert peak(result, "generate") == 3.5 * SHARD
    phases = result.rl_phases
    assert phases["sync"] == pytest.approx((3 / 4 * 4 + 2) * PARAMETERS / 1e9, rel=0.01)
    assert result.step_time == pytest.approx(sum(phases.values()))
    trainer = phases["other"] + phases["log_probs"] + phases["update"]
    overlapped = zsim.simulate(grpo(rl__engine__asynchronous=True, **apart))
    assert overlapped.step_time == pytest.approx(phases["sync"] + max(trainer, phases["generate"]))


@pytest.mark.parametrize("sharding", [{}, {"sharding": "megatron", "parallel": {"pipeline": 2}}])
def test_rank_0_broadcasts_to_the_engine_through_its_own_nic(sharding):
    cluster = {"ranks": 16, "slow_nodes": {1: 3}, "inter_node": {"bandwidth": "8 GB/s"}}
    cluster["fabric"] = {"cards": 8}
    result = zsim.simulate(grpo(cluster=cluster, rl__engine__ranks=8, **sharding))
    (row,) = synced(result).query("axis == 'engine'").itertuples()
    assert (row.op, row.bytes, row.root, row.group_size) == ("broadcast", 2 * PARAMETERS, 0, 9)
    least = 3 * 2 * PARAMETERS / 1e9  # Each of a node's eight NICs carries 1 GB/s.
    assert least < row.end - row.start < result.rl_phases["sync"] < 3 * least


@pytest.mark.parametrize(("apart", "rank", "factor"), [(None, 1, 2), (2, 3, 2), (2, 1, 1)], ids=str)
def test_a_straggler_slows_generation_if_the_engine_runs_on_it(apart, rank, factor):
    sound, slow = (
        zsim.simulate(grpo(rl__engine__ranks=apart, cluster__stragglers=each)).rl_phases["generate"]
        for each in (None, {rank: 2})
    )
    assert slow == pytest.approx(factor * sound)


@pytest.mark.parametrize("short", [{"rl__mini_batch": 248}, {"training__micro_batch": 48}])
def test_a_short_last_batch_costs_only_its_own_sequences(short):
    job = {"rl__prompts": 64, "rl__response_lengths": {"mean": 992, "max": 992}}
    job |= {"training__micro_batch": 32 if "training__micro_batch" in short else 2}
    even, uneven = (zsim.simulate(grpo(**job | each)).rl_phases for each in ({}, short))
    for phase in ("log_probs", "update"):
        assert uneven[phase] == pytest.approx(even[phase], rel=0.1)


def test_sequences_that_share_a_row_do_not_attend_to_each_other_in_log_probs():
    job = {"model": MODEL, "rl__prompts": 512, "training__attention": "flash2"}
    joined = zsim.simulate(grpo(training__micro_batch_tokens=512 * 128, **job)).rl_phases
    rows = zsim.simulate(grpo(training__micro_batch=512, **job)).rl_phases
    assert joined["log_probs"] == pytest.approx(rows["log_probs"], rel=0.05)


def test_grouping_sorts_only_what_a_rank_has_in_one_step():
    def computed(**changes):
        varying = grpo(rl__response_lengths={"mean": 100, "max": 500}, **changes)
        return prepare(varying).batches.tokens.sum()

    assert computed(rl__mini_batch=8, data__grouped=True) == computed(rl__mini_batch=8)
    assert computed(data__grouped=True) < 0.95 * computed()


def test_the_engine_ends_a_response_at_its_max_length():
    assert set(prepare(grpo(rl__engine__max_length=100)).rollout.engine.responses) == {100 - 32}


@pytest.mark.parametrize("ranks", [2, 12])
def test_a_server_is_an_engine_on_further_ranks(ranks):
    server = zsim.simulate(grpo(rl__engine__ranks=ranks, rl__engine__server=True))
    within = zsim.simulate(grpo(rl__engine__ranks=ranks, cluster__ranks=RANKS + ranks))
    assert server.rl_phases == within.rl_phases


def test_the_updates_are_ordinary_steps_without_the_reference():
    training = {"micro_batch": 2, "accumulation": 2, "sequence_length": 128}
    plain = zsim.simulate({**GRPO, "model": MODEL, "rl": None, "training": training})
    result = zsim.simulate(grpo(rl__mini_batch=16, rl__epochs=3))
    expected = 2 * 3 * plain.step_time * RL["tools"]["pass_factor"]
    assert result.rl_phases["update"] == pytest.approx(expected, rel=1e-3)
    assert plain.rl_phases is result.epoch is None


def test_log_probs_take_a_pass_for_each_model_over_all_sequences():
    def seconds(**changes):
        return zsim.simulate(grpo(model=MODEL, **changes)).rl_phases["log_probs"]

    assert seconds(rl__old_log_probs=False) == 0
    assert seconds(rl__prompts=16) == pytest.approx(2 * seconds())
    assert zsim.simulate(grpo()).rl_phases["log_probs"] > 1.5 * seconds()


def test_a_budget_of_tokens_gives_equal_micro_batches_and_the_peak():
    job = prepare(grpo(training__micro_batch_tokens=300))
    assert job.pipeline.micro_batches == 4  # A rank has 8 x 128 tokens.
    assert np.unique(job.batches.tokens).tolist() == [256]
    assert job.workload.tokens == 300


def test_memory_is_sized_for_the_limit_and_a_full_cache_slows_generation():
    lengths = {"mean": 100, "max": 4064}
    assert prepare(grpo(rl__response_lengths=lengths)).workload.tokens == 2 * 4096
    token = 2 * LAYERS * HIDDEN * 2
    fraction = (GIB + 2 * PARAMETERS + 2.5 * 80 * token) / (8 * GIB)  # 80 tokens on average.
    engine = prepare(grpo(rl__engine__memory_fraction=fraction)).rollout.engine
    assert engine.decoding.running.max() == 2
    assert engine.decoding.seconds > 3 * prepare(grpo()).rollout.engine.decoding.seconds


@pytest.mark.parametrize(
    "sharding",
    [
        "ddp",
        "torch-zero",
        "fsdp",
        "fsdp1",
        "megatron",
        {"framework": "megatron", "options": {"use_distributed_optimizer": True}},
        *({"framework": name, "stage": n} for name in ("generic", "deepspeed") for n in (1, 2, 3)),
    ],
    ids=str,
)
def test_every_framework_offloads_all_its_state_and_gets_it_back(sharding):
    job = {"sharding": sharding, "checkpoint": {"resume": "host"}}
    kept = zsim.simulate(grpo(**job))
    moved = zsim.simulate(grpo(rl__offload=["parameters", "optimizer"], **job))
    rows = moved.memory.query("phase == 'generate' and space == 'device'")
    assert set(rows.category) <= {"inference engine", "communication", "checkpoint"}
    for phase in ("save", "resume"):
        assert peak(moved, phase) == peak(kept, phase)


@pytest.mark.parametrize(
    ("changes", "phase", "key"),
    [
        ({"rl__engine__memory_fraction": 0.9}, "init", "rl.engine.memory_fraction"),
        ({"rl__engine": {"memory_fraction": 0.75, "sleep": False}}, "log_probs", "rl.engine.sleep"),
        ({"rl__log_prob_batch": 64}, "log_probs", "rl.log_prob_batch"),
        ({"training__micro_batch_tokens": 10**5}, "log_probs", "training.micro_batch_tokens"),
    ],
)
def test_a_crash_names_its_phase_and_its_fix_fits(changes, phase, key):
    lengths = {"mean": 2000, "max": 2016}
    job = grpo(rl__response_lengths=lengths, rl__prompts=64, training__micro_batch=8, **changes)
    figures = zsim.simulate(job).to_dict()
    assert figures["device"]["first_overflow"]["phase"] == phase
    assert key in figures["remedy"]["change"]
    assert zsim.simulate(job.replace(figures["remedy"]["change"])).verdict == "fits"


def test_a_sync_that_gathers_the_whole_model_is_fixed_by_parts():
    changes = {"model": "llama-3.1-70b", "cluster": {"ranks": 32}, "training__recompute": "full"}
    engine = {"tensor": 8, "memory_fraction": 0.4}
    job = grpo(rl__sync__gather="model", rl__engine=engine, **changes)
    figures = zsim.simulate(job.replace({"training.steps": 2})).to_dict()
    assert figures["worst_phase"] == "sync"
    assert list(figures["remedy"]["change"]) == ["rl.sync.parts"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rl__engine__memory_fraction": 0.1}, "cannot start.*at least 0.13"),
        ({"rl__engine": {"ranks": 2, "memory_fraction": 0.9}}, "own ranks run out.*at most 0.84"),
        ({"rl__engine__ranks": 2, "rl__sync__bucket": "7 GiB"}, "the sync's buffers"),
        ({"model__head": {"labels": 1}}, "generates no tokens"),
        ({"rl__engine__tensor": 3}, "must divide the engine's 4 ranks"),
        ({"rl__engine__ranks": 4}, "must leave the trainer"),
        ({"rl__engine__asynchronous": True}, "devices of its own"),
        ({"rl__mini_batch": 2}, "each of 4 data-parallel ranks"),
        ({"rl__response_lengths": {"mean": 5}}, "needs its limit"),
        ({"rl__sync__gather": "adapters"}, "no adapters"),
        ({"data__lengths": {"mean": 5}}, "its own prompt_lengths"),
        ({"rl": None, "training__micro_batch_tokens": 512}, "needs the section `rl`"),
        ({"model": {"parameters": 10**6}}, "architecture"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(zsim.ScenarioError, match=message):
        zsim.simulate(grpo(**changes))


def test_the_other_studies(cli, saved):
    assert "RL step" in " ".join(zsim.verify(grpo())["not_checked"])
    phases = [row["phase"] for row in zsim.checkpoint(grpo())["phases"]]
    assert phases == ["init", "training", "save", "resume"]
    assert "plan does not search RL steps" in cli("plan", str(SCENARIOS / "grpo.yaml")).err
    run = cli("compare", str(saved(grpo().text(), "rl.yaml")), "--vary", "rl.engine.ranks=1,2")
    assert run.status == 0, run.err


def test_the_screen_and_the_plots_show_each_phase(cli, saved):
    screen = " ".join(cli("run", str(saved(grpo().text(), "rl.yaml"))).out.split())
    result = zsim.simulate(grpo())
    share = result.rl_phases["generate"] / result.step_time
    assert f"generate {share:.0%} ({(BUDGET + 3.5 * SHARD) / GIB:.2f} GiB)" in screen
    ticks = [tick.get_text().split("\n")[0] for tick in result.plot_memory().get_xticklabels()]
    assert ticks[2:6] == ["sync", "generate", "log_probs", "update"]
    assert [t.get_text() for t in result.plot_timeline().get_yticklabels()] == ["trainer", "engine"]


@pytest.mark.parametrize("name", ["gpg-fsdp", "practice-dapo7b-9", "nemo03-8b-dtensor"])
def test_a_published_step_is_within_the_range(name):
    lines = (ROOT / "benchmarks/data/rl_runs.jsonl").read_text().splitlines()
    run = next(run for run in map(json.loads, lines) if run["id"] == name)
    result = zsim.simulate(run["scenario"])
    low, high = result.step_time_range
    assert low < run["seconds"]["step"] < high < 3 * low
    assert result.verdict == "fits"
