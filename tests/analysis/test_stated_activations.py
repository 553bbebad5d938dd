"""`training.activation_memory` is that of one micro-batch, so a sweep may not leave it as it is."""

import pytest
from support import scenario

import zsim

GIB = 2**30
KEY = "training.activation_memory"


def stating(memory, sharding="ddp", **training):
    return scenario(ranks=2, sharding=sharding, training={"activation_memory": memory} | training)


def runs(job, axes):
    return zsim.compare(job, vary=axes, jobs=1)


@pytest.mark.parametrize(
    ("key", "values"),
    [("training.micro_batch", [1, 2, 8]), ("training.sequence_length", [32, 64, 256])],
)
def test_it_scales_with_the_tokens(key, values):
    swept = runs(stating("2 GiB", micro_batch=2, sequence_length=64), {key: values})
    assert list(swept.peak_bytes // GIB) == [1, 2, 8]
    assert [any("is scaled" in text for text in each) for each in swept.warnings] == [
        True,
        False,
        True,
    ]


def test_it_scales_with_a_micro_batch_from_a_ds_config():
    options = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": 3}}
    job = stating("40 GiB", {"framework": "deepspeed", "options": options})
    swept = runs(job, {"sharding.options.train_micro_batch_size_per_gpu": [4, 8]})
    assert list(swept.verdict) == ["fits", "out-of-memory"]


def test_a_figure_that_the_sweep_states_is_kept():
    swept = runs(stating("2 GiB"), {"training.micro_batch": [4], KEY: ["3 GiB"]})
    assert list(swept.peak_bytes // GIB) == [3]


def test_a_change_that_it_cannot_follow_is_named():
    same, other = runs(stating("2 GiB"), {"training.recompute": ["none", "full"]}).gaps
    assert [gap for gap in same if gap["key"] == KEY] == []
    (gap,) = (gap for gap in other if gap["key"] == KEY)
    assert "the change of recomputation" in gap["reason"] and gap["memory"] == "either"


def test_a_plan_does_not_take_a_larger_micro_batch_as_free():
    job = stating("30 GiB", accumulation=4)
    axes = {"training.micro_batch": [1, 2, 4]}
    plans = zsim.plan(job, vary=axes, pin=["sharding.framework"], jobs=1)
    assert plans[plans.verdict == "fits"].micro_batch.max() == 2
