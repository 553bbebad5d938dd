"""What DeepSpeed 0.20.3 accepts runs, and its memory options act as its source says."""

import json

import pytest
from support import DATA, layout_of, scenario

import zsim
from zsim.frameworks.deepspeed import FRAMEWORK
from zsim.frameworks.deepspeed.config import usual_name
from zsim.frameworks.deepspeed.options import DeepSpeedConfig

MIB = 2**20


def deepspeed(model="gpt2", ranks=4, training=None, cluster=None, **options):
    options = {"bf16": {"enabled": True}, "zero_optimization": {"stage": 2}} | options
    sharding = {"framework": "deepspeed", "options": options}
    return scenario(model, ranks, cluster, sharding=sharding, training=training or {})


def remarks_on(options):
    return layout_of(deepspeed({"parameters": 1000}, **options)).job.remarks


@pytest.mark.parametrize(
    "options",
    [
        {"_comment": "ours"},
        {"$schema": "ds.json"},
        {"seed": 1},
        {"fp32_allreduce": False},
        {"optimizer": {"type": "AdamW", "_comment": "ours"}},
    ],
)
def test_a_key_that_deepspeed_ignores_gets_a_note(options):
    remarks = remarks_on(options)
    assert not remarks.warnings
    assert sum(note.startswith("DeepSpeed ignores") for note in remarks.notes) == 1


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        ({"gradient_cliping": 2}, "ignores gradient_cliping; did you mean 'gradient_clipping'?"),
        ({"data_types": {"grad_acum_dtype": "fp32"}}, "did you mean 'grad_accum_dtype'?"),
        ({"offload_optimizer": {"device": "cpu"}}, "outside zero_optimization"),
        ({"Gradient_Clipping": 2}, "only in lower case"),
        ({"fp16": {"enabled": False, "opt_level": "O2"}}, "will not start with fp16.opt_level"),
        ({"amp": {"enabled": False}}, "will not start with amp"),
        ({"zero_optimization": {"mics_shard_size": -1}}, "will not start with mics_shard_size"),
        (
            {"zero_optimization": {"stage": 2, "offload_optimizer": {"ratio": 0.3}}},
            "a ratio below 1 needs stage 3",
        ),
    ],
)
def test_it_runs_with_one_warning(options, warning):
    (found,) = remarks_on(options).warnings
    assert warning in found


@pytest.mark.parametrize(
    ("options", "key", "memory"),
    [
        ({"optimizer": {"type": "Lion"}}, "optimizer.type", "same"),
        ({"optimizer": {"type": "OneBitAdam"}}, "optimizer.type", "either"),
        ({"compile": {"deepcompile": True}}, "compile", "either"),
        (
            {"bf16": {"enabled": True, "bf16_optimizer_states": True}},
            "bf16_optimizer_states",
            "less",
        ),
        ({"bf16": {"enabled": "auto"}}, "bf16.enabled", "either"),
        ({"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}, "nvme", "less"),
    ],
)
def test_what_could_change_the_answer_is_a_gap(options, key, memory):
    remarks = remarks_on(options)
    assert {gap.key: gap.memory for gap in remarks.gaps}[key] == memory
    assert not remarks.warnings


def test_every_key_of_deepspeed_s_own_classes_is_classified_with_its_default():
    recorded = json.loads((DATA / "keys/deepspeed.json").read_text())
    assert recorded["release"] in FRAMEWORK.follows
    older = ("cpu_offload", "cpu_offload_param")  # These are moved to their new sections.
    for key, default in recorded["keys"].items():
        section, (*path, name) = DeepSpeedConfig(), map(usual_name, key.split("."))
        for part in path:
            section = getattr(section, part)
        assert name in (*section.names(), *older), key
        if None not in (default, ours := getattr(section, name, None)):
            assert ours == default, key


@pytest.mark.parametrize(("ratio", "on_device"), [(1, 0), (0.8, 0), (0.5, 2), (0.1, 3), (0, 4)])
def test_a_partial_offload_keeps_the_first_sub_groups_on_the_device(ratio, on_device):
    """`stage3.py` keeps int((1 - ratio) x 4) of four: master, gradient and both moments in fp32."""
    model = {"params": [{"name": f"w{n}", "shape": [1024, 1024]} for n in range(4)]}
    offload = {"device": "cpu", "ratio": ratio, "pin_memory": False}
    zero = {"stage": 3, "sub_group_size": MIB // 4, "offload_optimizer": offload}
    rows = zsim.simulate(deepspeed(model, zero_optimization=zero)).memory
    state = rows[rows.category.isin(["master", "first moment", "second moment", "gradient"])]
    held = state.query("rank == 0 and phase == 'update' and space == 'device'").bytes.sum()
    assert held == on_device * 16 * MIB // 4


def test_a_feature_that_is_switched_off_is_no_news():
    assert not remarks_on({"compile": {"deepcompile": False}, "autotuning": {}}).warnings


def test_an_empty_optimizer_type_names_none():
    data = deepspeed({"parameters": 1000}, optimizer={"type": ""})
    assert layout_of(data).job.settings.optimizer.name == "adamw"


def test_another_kind_of_json_is_no_ds_config(saved):
    path = saved({"model_type": "llama"}, "config.json")
    with pytest.raises(zsim.ScenarioError, match="a ds_config is an object with keys such as"):
        layout_of(scenario(sharding={"framework": "deepspeed", "options": str(path)}))


def host_bytes(data):
    memory = zsim.simulate(data).memory
    return memory.query("rank == 0 and phase == 'forward' and space == 'host'").bytes.sum()


@pytest.mark.parametrize(
    ("stage", "section", "extra"),
    [
        # A rank has 3 Mi elements. Blocks of 12 and 6 MiB take 16 and 8.
        (2, "offload_optimizer", 4 + 4 + 2),
        (3, "offload_optimizer", 4 + 4 + 2),
        (3, "offload_param", 8),
    ],
)
def test_pinned_blocks_are_rounded_up_to_powers_of_two(stage, section, extra):
    def held(pinned, device="h100-80gb"):
        zero = {"stage": stage, section: {"device": "cpu", "pin_memory": pinned}}
        model = {"params": [{"name": "a.weight", "shape": [12 * 1024, 1024]}]}
        return host_bytes(deepspeed(model, cluster={"device": device}, zero_optimization=zero))

    assert held(True) - held(False) == extra * MIB
    assert held(True, "cpu") == held(False, "cpu")


@pytest.mark.parametrize(("recompute", "least", "most"), [("none", 7, 8), ("full", 0.5, 1)])
def test_without_the_efficient_linear_gathered_weights_stay_for_backward(recompute, least, most):
    def peak(efficient):
        zero = dict.fromkeys(("max_reuse_distance", "prefetch_bucket_size"), 0)
        zero |= {"stage": 3, "memory_efficient_linear": efficient, "reduce_bucket_size": 1000}
        model = {"layers": 8, "hidden": 1024, "heads": 8, "vocab": 8}
        training = {"sequence_length": 1, "recompute": recompute}
        memory = zsim.simulate(deepspeed(model, 64, training, zero_optimization=zero)).memory
        return memory.query("rank == 0 and phase == 'backward' and space == 'device'").bytes.sum()

    block = 12 * 1024 * 1024 * 2
    assert least * block < peak(False) - peak(True) <= most * block


def test_a_plan_keeps_every_key_that_it_did_not_search():
    zero = {"stage": 3, "stage3_gather_16bit_weights_on_model_save": True, "overlap_comm": False}
    data = deepspeed(scenario()["model"], zero_optimization=zero, _comment="ours")
    pins = ["sharding.framework", "training.recompute", "checkpoint.mode"]
    plans = zsim.plan(data, pin=pins, vary={"bucket_size": [MIB]}, jobs=1)
    assert set(plans.stage) == {1, 2, 3}
    for options in (plan.data["sharding"]["options"] for plan in plans.scenario):
        assert options["_comment"] == "ours"
        assert options["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"]
        assert options["zero_optimization"]["overlap_comm"] is False


def test_auto_takes_trainers_defaults_unless_the_scenario_says():
    options = {"train_micro_batch_size_per_gpu": "auto", "bf16": {"enabled": "auto"}}
    own = {"model": "gpt2", "cluster": {"ranks": 2}}
    own["sharding"] = {"framework": "deepspeed", "options": options}
    job = layout_of(own).job
    assert (job.workload.micro_batch, job.precision.name) == (8, "fp32")
    job = layout_of(own | {"training": {"micro_batch": 2, "precision": "bf16-master"}}).job
    assert (job.workload.micro_batch, job.precision.name) == (2, "bf16-master")
