"""Remedies, and what is said about the job that resumes."""

import pytest
from support import inventory, scenario

import zsim
from zsim.study.goodput import Risk

DS_CONFIG = {
    "bf16": {"enabled": True},
    "zero_optimization": {"stage": 3},
    "train_batch_size": 64,
    "train_micro_batch_size_per_gpu": 8,
    "gradient_accumulation_steps": 1,
}


@pytest.fixture
def deepspeed(saved):
    sharding = {"framework": "deepspeed", "options": str(saved(DS_CONFIG, "ds.json"))}
    return zsim.load(scenario("llama-3-8b", 8, sharding=sharding))


def test_a_smaller_micro_batch_is_tried_even_where_a_file_states_it(deepspeed):
    remedy = zsim.checkpoint(deepspeed)["remedy"]
    change = remedy["change"]
    assert change["training.micro_batch"] * change["training.accumulation"] == 8
    assert zsim.simulate(deepspeed.replace(change)).verdict == remedy["verdict"] == "fits"


def test_offload_is_tried_when_nothing_else_is_left_to_shard():
    data = scenario("llama-3-8b", 1, sharding="fsdp")
    remedy = zsim.checkpoint(data)["remedy"]
    assert (remedy["same_numbers"] or remedy)["change"] == {
        "sharding.options.offload_policy": "cpu"
    }


def test_resuming_onto_the_device_is_tried_before_more_host_memory():
    data = scenario("llama-3-8b", 16, {"host_memory": "128 GiB"}, sharding="deepspeed")
    assert zsim.checkpoint(data)["remedy"]["change"] == {"checkpoint.resume": "device"}


def test_a_stated_global_batch_does_not_stop_the_move(deepspeed):
    assert zsim.checkpoint(deepspeed, resume_on=32)["reshard"]["ranks"] == 32


def test_a_job_that_loads_and_then_cannot_train_does_not_fit():
    data = scenario("llama-3-8b", 16, sharding="fsdp", training={"sequence_length": 8192})
    moved = zsim.checkpoint(data, resume_on=2)["reshard"]
    assert (moved["resume"]["verdict"], moved["verdict"]) == ("fits", "out-of-memory")


def test_frozen_shards_move_too():
    moved = zsim.checkpoint(scenario(inventory(60, 24, frozen=[0]), 2, sharding="fsdp"), 3)[
        "reshard"
    ]
    size = 60 * 4 + 24 * 12
    assert sum(move["bytes"] for move in moved["moves"]) == size
    # An old half is read whole, and the middle third lies in both.
    assert moved["read_bytes"] == [size // 2, size, size // 2]


def test_saves_cannot_come_faster_than_they_are_written():
    risk = Risk(stall=0.0, restart=0.0, time_between_failures=1e12, shortest_interval=1000)
    assert risk.expected_goodput(60) == pytest.approx(0.06)
    assert risk.simulated_goodput(60) == pytest.approx(0.06)


def test_verify_refuses_an_incomplete_checkpoint():
    proof = zsim.verify(scenario(sharding="torch-zero", checkpoint={"only_target": True}))
    assert not proof["passed"]
    assert "the checkpoint lacks state" in proof["audit"][0]["detail"]
