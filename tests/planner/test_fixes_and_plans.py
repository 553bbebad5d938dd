"""A search covers whatever a fix may change, and keeps the gaps that its plans do not settle."""

import json
import shutil
from pathlib import Path

import pytest
from support import scenario

import zsim
from zsim.analysis import sweep
from zsim.analysis.editing import editing
from zsim.analysis.fix_candidates import FixCandidate, fix_candidates
from zsim.analysis.fixes import _FixSearch, fix_for
from zsim.jobfiles.planned import flat_settings
from zsim.planner.bounds import Bounds
from zsim.planner.question import Question, spaces_of
from zsim.program.operations import STEP_PHASES
from zsim.simulation import run
from zsim.simulation.prepare import prepare
from zsim.simulation.run import simulate

EXAMPLES = Path(__file__).parents[2] / "scenarios/jobs"
SMALL = {"layers": 2, "hidden": 512, "heads": 8, "vocab": 100_000, "gated_mlp": True}
WIDE = {"layers": 2, "hidden": 2048, "heads": 8, "vocab": 256, "gated_mlp": True}
SHORT = {"sequence_length": 64}
NARROW = {"sharding.framework": ["fsdp"], "parallel.tensor": [1], "parallel.pipeline": [1]}


def job(memory, model, ranks=1, **sections):
    return zsim.load(
        scenario(model, ranks, {"device": {"memory": memory, "reserve": 0}}, **sections)
    )


def assert_no_fix_beats_the_best_plan(asked, pin=("sharding.framework", "parallel")):
    """The pins only take plans away, and so make the test both harder and quicker."""
    fix = fix_for(simulate(asked))
    fix = fix.same_numbers or fix
    best = zsim.plan(asked, pin=pin, jobs=1).iloc[0]
    assert (fix.outcome.verdict.as_read, best.verdict_as_read) == ("fits", "fits")
    assert best.step_time <= fix.step_time * (1 + 1e-9), fix.change
    return best


@pytest.mark.parametrize(
    ("memory", "model", "ranks", "sections"),
    [
        ("4 GiB", SMALL, 1, {"sharding": "ddp", "training": {"sequence_length": 8192}}),
        (
            "5 GiB",
            SMALL,
            1,
            {"sharding": "fsdp", "training": {"sequence_length": 16384, "attention": "unfused"}},
        ),
        ("1.9 GiB", WIDE, 1, {"sharding": "fsdp1", "training": SHORT}),
        ("1.6 GiB", WIDE, 2, {"sharding": "deepspeed", "training": SHORT}),
        ("1.3 GiB", WIDE, 2, {"sharding": "megatron", "training": SHORT}),
        (
            "3 GiB",
            SMALL,
            1,
            {
                "sharding": "ddp",
                "training": {"sequence_length": 512},
                "evaluation": {"micro_batch": 32},
            },
        ),
    ],
    ids=["loss", "attention", "offload", "deepspeed", "megatron", "evaluation"],
)
def test_no_fix_beats_the_best_plan(memory, model, ranks, sections):
    assert_no_fix_beats_the_best_plan(job(memory, model, ranks, **sections))


def test_no_fix_beats_the_best_plan_for_the_example_recipe(tmp_path):
    asked = recipe(tmp_path)
    pins = ("sharding.framework", "sharding.stage", "parallel")
    assert "fused kernels" in assert_no_fix_beats_the_best_plan(asked, pins).also


def test_a_plan_offloads_a_7b_model_on_two_small_cards():
    """Adam's 16 bytes for each of 7.6 billion parameters take 113 GiB, and the cards have 48."""
    asked = zsim.load(
        None, {"model": "qwen2.5-7b", "cluster.device": "rtx4090", "cluster.ranks": 2}
    )
    best = assert_no_fix_beats_the_best_plan(asked)
    adapters = [fix for fix in fix_for(simulate(asked)).alternatives if "LoRA" in fix.kind]
    assert [fix.outcome.job.workload.compile for fix in adapters] == [False, False]
    assert "offload" in best.also
    assert best.node_host_peak_bytes > 7.6e9 * 12


def test_a_plan_that_is_only_tight_gets_expandable_segments():
    """The default allocator's margin holds one more of the largest tensor, here the logits."""
    sections = {"sharding": "fsdp", "training": {"sequence_length": 2048}}
    pins = ["sharding.framework", "training.loss", "training.recompute", "training.kernels"]
    peak = zsim.plan(job("80 GiB", SMALL, **sections), pin=pins, jobs=1).peak_bytes[0]
    best = zsim.plan(job(int(1.06 * peak), SMALL, **sections), pin=pins, jobs=1).iloc[0]
    assert (best.also, best.verdict) == ("expandable segments", "fits")
    assert any("expandable_segments:True" in n for n in zsim.launch_files(best.scenario)["notes"])


def test_pruning_loses_no_plan_that_offloads():
    asked = job("1.2 GiB", WIDE, 2, training={"sequence_length": 1024, "accumulation": 2})
    vary = {"training.recompute": ["none", "full"], "training.loss": ["full"]}
    vary |= {"bucket_size": ["25 MiB"], "parallel.tensor": [1], "parallel.pipeline": [1]}
    quick, full = (
        zsim.plan(asked, vary=vary, exhaustive=every, jobs=1).query("verdict == 'fits'")
        for every in (False, True)
    )
    assert full.also.str.contains("offload").sum() > 8
    assert list(quick.step_time[:8]) == list(full.step_time[:8])


def test_no_offload_comes_in_under_its_bounds():
    (space,) = spaces_of(job("1 GiB", WIDE, 2, training=SHORT), Question())
    kinds = {group.choice[:2]: group for group in space.groups if not group.dims.enabled}
    groups = [
        each for group in kinds.values() for each in space.relieved(group, "forward", "device")
    ]
    assert {group.choice.framework for group in groups} == {"fsdp", "deepspeed", "megatron"}
    rows = sweep.Runner(1).run([space.point(group, "none", None) for group in groups])
    for group, (_, row) in zip(groups, rows, strict=True):
        bound = Bounds().of_plan(group, "none")
        assert bound.step_time <= row["step_time"] and bound.peak_bytes <= row["peak_bytes"], row


def test_a_plan_keeps_the_doubt_about_an_optimizer_and_settles_that_about_sharding(saved):
    text = "model_name_or_path: Qwen/Qwen2.5-0.5B\nmax_length: 128\noptim: schedule_free_adamw\n"
    asked = zsim.load(
        saved(text + "per_device_train_batch_size: 1\n", "job.yaml"), {"cluster.ranks": 2}
    )
    assert {"optim", "trainer", "accelerate_config"} <= {gap.key for gap in asked.settings.gaps}
    best = zsim.plan(asked, vary=NARROW | {"training.recompute": ["none"]}, jobs=1).iloc[0]
    keys = {gap["key"] for gap in best.gaps}
    assert {"optim", "trainer"} <= keys and "accelerate_config" not in keys
    assert best.verdict == zsim.simulate(best.scenario).verdict == "unknown"


def test_extremes_are_simulated_only_for_the_plans_that_are_shown(monkeypatch, cli, saved):
    gap = {"key": "k", "reason": "r", "memory": "more", "extremes": [{"training.steps": 3}]}
    data = scenario(WIDE, 2, training=SHORT, gaps=[gap])
    extremes = []

    def counting(changed):
        extremes.append(changed)
        return simulate(changed)

    monkeypatch.setattr(run, "simulate", counting)
    flags = ("--top", 1, "--pin", "parallel", "--vary", "sharding.framework=ddp", "--jobs", 1)
    runs = json.loads(cli("plan", saved(data), *flags, "--json").out)["runs"]
    assert (len(extremes), runs[0]["verdict"]) == (1, "fits")
    assert {(row["verdict"], row["verdict_as_read"]) for row in runs[1:]} == {("unknown", "fits")}


def test_where_no_plan_fits_the_screen_says_what_would(cli, saved):
    cluster = {"device": {"memory": "0.5 GiB", "reserve": 0}, "host_memory": "1 GiB"}
    data = scenario(WIDE, 1, cluster, sharding="fsdp", training=SHORT)
    screen = " ".join(
        cli("plan", saved(data), "--pin", "sharding.framework", "--jobs", 1).out.split()
    )
    assert screen.startswith("out-of-memory: no plan fits")
    assert "Fix --set sharding.options.offload_policy=cpu" in screen
    assert "cluster.host_memory=" in screen and "of host memory" in screen.partition("Fix")[2]


@pytest.mark.parametrize(
    "flags", [(), ("--fewest",), ("--days", 1, "--set", "training.tokens=1e9")]
)
@pytest.mark.parametrize(("ranks", "batch"), [(1, 100000007), (8, 100000007), (8, 10**15)])
def test_a_huge_global_batch_is_refused(cli, flags, ranks, batch):
    asked = ("--model", "llama-3-8b", "--ranks", ranks, "--global-batch", batch)
    refused = cli("plan", *asked, *flags)
    assert (refused.status, "--global-batch" in refused.err) == (2, True)


def recipe(tmp_path):
    folder = shutil.copytree(EXAMPLES, tmp_path / "jobs")
    return zsim.load(folder / "sft.yaml", {"cluster.ranks": 8})


def test_a_fix_can_edit_the_ds_config_that_a_recipe_names(tmp_path):
    outcome = simulate(asked := recipe(tmp_path))
    changes = outcome.framework.fixes(outcome.layouts[0])
    search = _FixSearch(outcome, STEP_PHASES)
    edit = editing(asked)(search._merged([FixCandidate(list(changes)[-1])]))
    zero = json.loads(edit.files["ds_config.json"])["zero_optimization"]
    assert (zero["stage"], zero["offload_param"]["device"]) == (3, "cpu")
    (tmp_path / "jobs/ds_config.json").write_text(edit.files["ds_config.json"])
    saved = zsim.load(tmp_path / "jobs/sft.yaml", {"cluster.ranks": 8})
    assert flat_settings(prepare(saved)) == flat_settings(prepare(edit.scenario))


@pytest.mark.parametrize(
    ("framework", "dtype", "compiles"),
    [("fsdp", "bf16", True), ("ddp", "nf4", False), ("deepspeed", "bf16", False)],
)
def test_compiling_is_not_offered_where_its_gain_is_unknown(framework, dtype, compiles):
    model = {"source": WIDE, "lora": {"rank": 8}, "frozen_dtype": dtype}
    asked = job("80 GiB", model, 2, sharding=framework, training=SHORT)
    offered = [c.change for c in fix_candidates(simulate(asked), "forward")]
    assert ({"training.compile": True} in offered) == compiles
    (space,) = spaces_of(asked, Question(pins=["sharding.framework"]))
    assert (
        any(("training.compile", True) in g.constraints.overrides for g in space.groups) == compiles
    )


@pytest.mark.parametrize(("framework", "is_measured"), [("fsdp", True), ("ddp", False)])
def test_the_range_says_where_no_compiled_run_was_measured(framework, is_measured):
    asked = job("80 GiB", WIDE, 2, sharding=framework, training=SHORT | {"compile": True})
    assert ("compiled under" in simulate(asked).step_time_range.reason) != is_measured


def test_no_fix_beats_the_best_plan_for_a_node_without_a_framework():
    assert_no_fix_beats_the_best_plan(job("4 GiB", SMALL, training={"sequence_length": 8192}), ())


def test_torchtitan_saves_in_shards_under_ddp_too(saved):
    text = (
        '[model]\nname = "llama3"\nflavor = "8B"\n[training]\nlocal_batch_size = 1\nseq_len = 64\n'
    )
    asked = zsim.load(saved(text, "job.toml"), {"cluster.ranks": 2})
    (space,) = spaces_of(asked, Question({"sharding.framework": ["ddp"]}))
    group = space.groups[0]
    point = space.point(group, "none", space.checkpoint_modes(group)[0])
    assert zsim.launch_files(point.scenario)["differences"] == {}
