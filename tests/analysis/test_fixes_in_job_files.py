"""A fix is lines of the job's own files, and its figures are those of the edited files."""

import json

import pytest
from support import scenario

import zsim
from zsim.jobfiles.launch.changes import Editor

MODEL = "Qwen/Qwen2.5-0.5B"
TRL = f"# trl sft --config job.yaml\nmodel_name_or_path: {MODEL}\nmax_length: 512\n"
JOBS = {
    "trl": ("job.yaml", f"{TRL}per_device_train_batch_size: 2\n"),
    "factory": (
        "job.yaml",
        f"model_name_or_path: {MODEL}\ntemplate: qwen\nfinetuning_type: full\nbf16: true\n",
    ),
    "axolotl": ("job.yaml", f"base_model: {MODEL}\nsequence_len: 512\nmicro_batch_size: 2\n"),
    "swift": ("job.sh", f"swift sft --model {MODEL} --tuner_type full --max_length 512\n"),
}
ONE = {"cluster.ranks": 1}
WIDE = {"layers": 2, "hidden": 2048, "heads": 8, "vocab": 256, "gated_mlp": True}


def editor(saved, tool, **overrides):
    name, text = JOBS[tool]
    return Editor(zsim.load(saved(text, name), ONE | overrides))


def test_the_figures_are_those_of_the_edited_file(cli, saved):
    text = f"{TRL}packing: true\nper_device_train_batch_size: 32\ngradient_checkpointing: false\n"
    flags = ("--ranks", 1, "--device", "rtx4090", "--set", "training.steps=1")
    path = saved(text, "job.yaml")
    fix = json.loads(cli("run", path, *flags, "--json").out)["remedy"]
    assert path.read_text() == text and not fix["flags"]
    lines = [line for each in fix["lines"] for line in each["put"]]
    assert lines and set(lines) <= set(fix["files"]["job.yaml"].splitlines())
    edited = json.loads(
        cli("run", saved(fix["files"]["job.yaml"], "job.yaml"), *flags, "--json").out
    )
    for key in ("verdict", "step_time", "peak_bytes"):
        assert edited[key] == fix[key]
    assert fix["verdict"] == "fits"


@pytest.mark.parametrize("tool", JOBS)
def test_every_fine_tuner_can_be_given_qlora(saved, tool):
    edit = editor(saved, tool).edit({"model.lora.rank": 16, "model.frozen_dtype": "nf4"})
    model = edit.scenario.data["model"]
    assert (model["lora"]["rank"], model["frozen_dtype"], edit.flags) == (16, "nf4", {})


@pytest.mark.parametrize(
    ("tool", "change", "line"),
    [
        ("trl", {"data.batching": "pack"}, "packing: true"),
        ("trl", {"data.batching": "padding-free"}, "padding_free: true"),
        ("trl", {"data.grouped": True}, "train_sampling_strategy: group_by_length"),
        ("factory", {"data.batching": "pack"}, "packing: true"),
        ("axolotl", {"data.grouped": True}, "group_by_length: true"),
        ("swift", {"data.grouped": True}, "--group_by_length true"),
    ],
)
def test_a_way_to_batch_is_the_tools_own_key(saved, tool, change, line):
    edit = editor(saved, tool, **{"data.lengths": {"median": 100}}).edit(change)
    assert [each.put for each in edit.lines] == [[line]]
    assert edit.scenario.settings.data.lengths


@pytest.mark.parametrize(
    "change", [{"training.recompute": "selective"}, {"sharding": "torch-zero"}]
)
def test_what_the_tool_has_no_key_for_is_refused(saved, change):
    with pytest.raises(zsim.ScenarioError):
        editor(saved, "trl").edit(change)


def test_a_key_that_the_command_sets_stays_a_flag(saved):
    edit = editor(saved, "trl", **{"training.recompute": "none"}).edit(
        {"training.recompute": "full"}
    )
    assert edit.flags == {"training.recompute": "full"}
    assert edit.scenario.settings.training.recompute == "full"


def test_a_config_from_the_command_line_is_edited_where_it_is(saved):
    config = saved('{"bf16": {"enabled": true}, "zero_optimization": {"stage": 2}}', "ds.json")
    job = zsim.load(saved(TRL, "job.yaml"), {"cluster.ranks": 2}, deepspeed=config)
    edit = Editor(job).edit({"sharding.options.zero_optimization.offload_optimizer.device": "cpu"})
    assert [(each.file, each.put) for each in edit.lines] == [("ds.json", ['"device": "cpu"'])]


def test_a_smaller_batch_does_not_say_which_trainer_a_recipe_is_for():
    gap = {"key": "trainer", "reason": "r", "memory": "more", "settled_by": "training.micro_batch"}
    job = zsim.load(scenario(WIDE, 1, training={"micro_batch": 2}, gaps=[gap]))
    assert Editor(job).edit({"training.micro_batch": 1}).scenario.settings.gaps


def test_a_job_that_runs_out_only_as_read_gets_a_fix_that_says_so(cli, saved):
    gap = {"key": "k", "reason": "r", "memory": "less"}
    cluster = {"device": {"memory": "3 GiB", "reserve": 0}}
    data = scenario(WIDE, 1, cluster, training={"micro_batch": 8}, gaps=[gap])
    screen = " ".join(cli("run", saved(data)).out.split())
    assert screen.startswith("unknown")
    assert "Fix as read, the job runs out of memory. If that holds: --set" in screen


def test_without_a_file_the_screen_says_what_these_cards_can_train(cli):
    out = cli("run", "--model", "qwen2.5-7b", "--device", "rtx4090", "--ranks", 2).out
    screen = " ".join(out.split())
    steps = [
        "offload_policy=cpu",
        "of host memory",
        " LoRA, which changes",
        "QLoRA, which",
        "8 GPUs",
    ]
    places = [screen.index(each, screen.index("Fix")) for each in steps]
    assert places == sorted(places)


def test_without_a_file_or_a_model_the_command_says_what_to_give(cli):
    refused = cli("run", "--ranks", 2)
    assert (refused.status, "--model" in refused.err) == (2, True)
