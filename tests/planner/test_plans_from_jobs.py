"""A plan for a job file is what its launch settings would start."""

import json

import pytest
from support import DATA

import zsim
from zsim.analysis import sweep
from zsim.jobfiles.launch.settings import launch_settings
from zsim.planner.bounds import Bounds
from zsim.planner.question import Question, spaces_of

MODEL = "Qwen/Qwen2.5-0.5B-Instruct"
TRL = f"model_name_or_path: {MODEL}\nmax_length: 256\nper_device_train_batch_size: 2\n"
JOBS = {
    "trl": TRL,
    "lora": f"{TRL}use_peft: true\n",
    "dpo": f"{TRL}beta: 0.1\n",
    "factory": f"model_name_or_path: {MODEL}\ntemplate: qwen\ndataset: d\nbf16: true\n",
    "axolotl": f"base_model: {MODEL}\noptimizer: adamw_8bit\nmicro_batch_size: 2\n",
}


@pytest.fixture
def space(saved):
    def of(name, **question):
        scenario = zsim.load(saved(JOBS[name], "job.yaml"), {"cluster.ranks": 2})
        return spaces_of(scenario, Question(**question))[0]

    return of


def one_of_each_kind(space):
    kinds = {(f.choice.framework, frozenset(f.dims.enabled), f.loss): f for f in space.groups}
    return [(group, space.recomputations(group)[-2]) for group in kinds.values()]


@pytest.mark.parametrize("name", JOBS)
def test_every_kind_of_plan_is_read_back_as_it_was_planned(name, space):
    for group, recompute in one_of_each_kind(found := space(name)):
        launch = launch_settings(found.point(group, recompute, None).scenario)
        assert launch.differences == {}, group[1:]


def test_no_plan_moves_a_paged_optimizer_to_a_framework_without_one(saved):
    text = f"{TRL}optim: paged_adamw_8bit\n"
    scenario = zsim.load(saved(text, "job.yaml"), {"cluster.ranks": 2})
    frameworks = {f.choice.framework for f in spaces_of(scenario, Question())[0].groups}
    assert "ddp" in frameworks
    assert frameworks.isdisjoint({"fsdp", "megatron"})


def test_the_bounds_hold_on_a_tools_terms(space):
    plans, bounds = one_of_each_kind(found := space("trl")), Bounds()
    rows = sweep.Runner(1).run([found.point(*plan, None) for plan in plans])
    for plan, (_, row) in zip(plans, rows, strict=True):
        assert bounds.of_plan(*plan).step_time <= row["step_time"] * (1 + 1e-9), row
        assert bounds.of_plan(*plan).peak_bytes <= row["peak_bytes"] + 1, row


@pytest.mark.parametrize("name", ["lora", "dpo", "axolotl"])
def test_megatron_is_tried_for_what_it_cannot_train_only_if_asked(name, space):
    assert "megatron" not in {group.choice.framework for group in space(name).groups}
    assert space(name, axes={"sharding.framework": ["megatron"]}).groups


def test_a_scenario_with_adapters_gets_no_plan_that_only_pretraining_tools_start():
    scenario = zsim.load({"model": {"source": MODEL, "lora": {"rank": 8}}, "cluster": {"ranks": 2}})
    (found,) = spaces_of(scenario, Question())
    kinds = {(f.choice.framework, f.dims.tensor, f.dims.pipeline) for f in found.groups}
    assert kinds == {(name, 1, 1) for name in ("ddp", "torch-zero", "fsdp", "deepspeed")}


def test_a_pair_is_never_split(space):
    assert {group.micro_batch % 2 for group in space("dpo").groups} == {0}


def test_bf16_means_autocast_under_ddp_and_a_master_copy_elsewhere(space):
    found = space("trl")
    precisions = {
        group.choice.framework: found.point(group, "none", None).scenario.data["training"][
            "precision"
        ]
        for group in found.groups
    }
    assert (precisions["ddp"], precisions["deepspeed"]) == ("bf16-autocast", "bf16-master")


def test_ones_own_best_plan_is_picked_by_name(cli):
    job = DATA / "jobs/torchtitan-8b/llama3_8b.toml"
    small = ("--ranks", 2, "--model", MODEL, "--set", "training.sequence_length=256", "--jobs", 1)
    pins = ("--pin", "parallel", "--pin", "training.micro_batch", "--pin", "training.recompute")
    asked = ("plan", job, *small, *pins, "--top", 1, "--pick", "yours")
    assert json.loads(cli(*asked, "--json").out)["launch"]["tool"] == "torchtitan"
    refused = cli(*asked, "--vary", "sharding.framework=ddp")
    assert (refused.status, "--pick" in refused.err) == (2, True)


def test_ones_own_way_to_save_stays(saved):
    text = '[model]\nname = "qwen3"\nflavor = "0.6B"\n[checkpoint]\nenable = true\n'
    scenario = zsim.load(saved(text + 'async_mode = "async"\n', "job.toml"), {"cluster.ranks": 2})
    (found,) = spaces_of(scenario, Question(pins=["sharding.framework"]))
    assert {found.checkpoint_modes(group)[0] for group in found.groups} == {"async"}


def test_no_plan_on_one_rank_is_refused(saved):
    scenario = zsim.load(saved(TRL, "job.yaml"), {"cluster.ranks": 1})
    for group, recompute in one_of_each_kind(spaces_of(scenario, Question())[0]):
        assert Bounds().of_plan(group, recompute).may_fit
