"""What a framework gets by default, and what it keeps when it borrows a checkpoint format."""

import pytest

import zsim
from zsim.frameworks.ddp import DdpHooks, DdpOptions, rebuilt_buckets
from zsim.frameworks.framework import Framework, replicated_stage
from zsim.frameworks.registry import FRAMEWORKS

JOB = {"model": "gpt2", "cluster": {"ranks": 4}}


@pytest.fixture
def bare(monkeypatch):
    def hooks(job):
        return DdpHooks(replicated_stage(job, rebuilt_buckets(job)))

    framework = Framework(name="bare", follows="no one", build_hooks=hooks, options=DdpOptions)
    monkeypatch.setitem(FRAMEWORKS, "bare", framework)
    return JOB | {"sharding": "bare"}


def test_a_framework_without_formats_saves_a_distributed_checkpoint(bare):
    assert zsim.checkpoint(bare)["format"] == "distributed checkpoint"


def test_a_framework_without_a_search_space_is_planned_as_stated(bare):
    plans = zsim.plan(bare, vary={"sharding.framework": ["bare"]}, jobs=1)
    assert set(plans.framework) == {"bare"}


@pytest.mark.parametrize("mode", ["sharded", "consolidated"])
def test_deepspeed_clones_its_weights_before_a_save_in_any_mode(mode):
    checkpoint = {"mode": mode, "gather_on_save": True}
    timeline = zsim.simulate(JOB | {"sharding": "deepspeed", "checkpoint": checkpoint}).timeline_of(
        3
    )
    copies = timeline[(timeline.phase == "save") & (timeline.name == "copy to host")]
    assert copies.bytes.iloc[0] == 2 * 124_439_808  # All of GPT-2 in bf16, though rank 0 writes.
