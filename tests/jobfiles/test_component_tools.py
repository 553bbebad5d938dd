"""torchtune's recorded peaks, and its rules and Automodel's as their sources have them."""

import json
from operator import attrgetter
from pathlib import Path

import pytest

import zsim
from zsim.jobfiles.launch.settings import launch_settings
from zsim.model.profile import profiles_of
from zsim.simulation.prepare import prepare
from zsim.simulation.run import simulate

DATA = Path(__file__).parents[1] / "data/torchtune"
PEAKS = json.loads((DATA / "peaks.json").read_text())
TUNE = """
model: {_component_: torchtune.models.llama3_2.llama3_2_1b}
tokenizer: {_component_: torchtune.models.llama3.llama3_tokenizer, max_seq_len: 1024}
dataset: {_component_: torchtune.datasets.alpaca_dataset, packed: true, source: mine}
optimizer: {_component_: torch.optim.AdamW, lr: 2e-5}
loss: {_component_: torchtune.modules.loss.CEWithChunkedOutputLoss}
batch_size: 2
batch_size_val: ${batch_size}
dtype: bf16
"""
AUTOMODEL = """
model: {pretrained_model_name_or_path: meta-llama/Llama-3.2-1B}
step_scheduler: {global_batch_size: 64, local_batch_size: 4, max_steps: 10}
distributed: {strategy: fsdp2, dp_size: none}
packed_sequence: {packed_sequence_size: 1024}
optimizer: {_target_: torch.optim.Adam}
"""


@pytest.fixture
def tune(saved):
    saved(TUNE, "config.yaml")
    launch = "tune run --nproc_per_node 4 full_finetune_distributed --config config.yaml"
    return lambda overrides="": zsim.load(saved(f"{launch} {overrides}\n", "train.sh"))


@pytest.fixture
def automodel(saved):
    saved(AUTOMODEL, "config.yaml")
    launch = "automodel config.yaml --nproc-per-node 8"
    return lambda flags="": zsim.load(saved(f"{launch} {flags}\n", "train.sh"))


def check(scenario, expected):
    assert {key: attrgetter(key)(scenario.settings) for key in expected} == expected


def doubts(scenario):
    return {gap.key: gap.memory for gap in scenario.settings.gaps if gap.memory != "same"}


@pytest.mark.parametrize("name", PEAKS)
def test_torchtune_s_peak_is_the_recorded_one(name):
    outcome = simulate(zsim.load(DATA / name, {"cluster.ranks": PEAKS[name]["ranks"]}))
    assert sum(t.elements for t in outcome.job.model.trainable) == PEAKS[name]["trainable"]
    peak = sum(holding.bytes for holding in outcome.verdict.device.point.holdings)
    assert peak == pytest.approx(PEAKS[name]["peak"], rel=0.02)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("", {"cluster.ranks": 4, "sharding.framework": "fsdp", "data.batching": "pack"}),
        ("batch_size=3 batch_size=5 dataset_val.source=x", {"training.micro_batch": 5}),
        ("batch_size=5 run_val_every_n_steps=9", {"evaluation.micro_batch": 5}),
        ("", {"checkpoint.mode": "consolidated", "checkpoint.save_in_turns": False}),
        ("enable_async_checkpointing=True", {"checkpoint.mode": "async"}),
        ("ac_mode=selective ac_option=2", {"training.recompute": 0.5}),
        ("ac_mode=full enable_activation_checkpointing=True", {"training.recompute": "none"}),
        ("data_parallel_replicate_dim=2", {"sharding.shard_group": 2}),
        ("loss._component_=torchtune.rlhf.loss.DPOLoss", {"training.micro_batch": 4}),
        (
            "optimizer._component_=bitsandbytes.optim.PagedAdamW8bit",
            {"optimizer.name": "adamw-8bit", "optimizer.paged": True},
        ),
    ],
)
def test_torchtune_s_overrides_win_over_its_config(overrides, expected, tune):
    check(scenario := tune(overrides), expected)
    assert doubts(scenario) == {}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("dtype=fp16", "stops at fp16"),
        ("optimizer_in_bwd=True gradient_accumulation_steps=2", "cannot accumulate"),
        ("tokenizer.max_seq_len=null", "needs tokenizer.max_seq_len to pack"),
        ("--config llama3/8B_full", "tune cp"),
    ],
)
def test_what_torchtune_stops_at_is_refused(overrides, message, tune):
    with pytest.raises(zsim.ScenarioError, match=message):
        tune(overrides)


def test_a_component_s_unknown_argument_is_a_gap_unless_it_is_the_data_s(tune):
    scenario = tune("model.num_layers=2 dataset.anything=1 quantizer.groupsize=8")
    assert doubts(scenario) == {"model.num_layers": "either", "quantizer.groupsize": "more"}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", {"cluster.ranks": 8, "training.accumulation": 2, "optimizer.name": "adam"}),
        ("--distributed.tp_size 2", {"training.accumulation": 4, "parallel.sequence": False}),
        (
            "--distributed.pp_size 2 --distributed.pipeline.pp_schedule interleaved1f1b "
            "--distributed.pipeline.layers_per_stage 3",
            {"parallel.virtual_stages": 3, "training.micro_batch": 1, "training.accumulation": 16},
        ),
        ("--distributed.strategy ddp", {"sharding.framework": "ddp"}),
    ],
)
def test_automodel_s_flags_win_over_its_config(flags, expected, automodel):
    check(scenario := automodel(flags), expected)
    assert {*doubts(scenario).values()} <= {"less"}


def test_automodel_s_wildcards_choose_the_adapters(saved):
    text = AUTOMODEL + "peft: {dim: 4, target_modules: ['*.q_proj', '*o_proj']}\n"
    model = prepare(zsim.load(saved(text, "a.yaml"), {"cluster.ranks": 8})).model
    assert sum(tensor.elements for tensor in model.trainable) == 16 * 2 * (2 * 4 * 2048)


def test_submodules_that_are_recomputed_apart_each_keep_their_input(automodel):
    def saved_by_a_block(flags):
        job = prepare(automodel(f"--distributed.activation_checkpointing true {flags}"))
        return sum(line.saved for line in profiles_of(job.model, job.workload)[2].lines)

    states = 4 * 1024 * 2048 * 2
    assert saved_by_a_block("") - saved_by_a_block("--model.force_hf true") == pytest.approx(
        3 * states, rel=0.02
    )


@pytest.mark.parametrize("text", [TUNE, AUTOMODEL])
@pytest.mark.parametrize(
    "change",
    [
        {"training.micro_batch": 1, "training.accumulation": 8},
        {"training.recompute": "full", "sharding.options.checkpoint_submodules": False},
        {"sharding.options.offload_policy": "cpu"},
        {"sharding.shard_group": 4, "optimizer.implementation": "fused"},
    ],
)
def test_a_change_is_written_in_the_tool_s_keys(text, change, saved):
    text = text.replace("3.2-1B}", "3.2-1B, force_hf: true}")
    launch = launch_settings(zsim.load(saved(text, "a.yaml"), {"cluster.ranks": 8}).replace(change))
    assert launch.differences == {}
    assert launch.files["a.yaml"] != text
