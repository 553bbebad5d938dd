"""Options as users write them, against what DeepSpeed's own parser makes of them."""

import pytest
from support import DATA, layout_of, recording, scenario

import zsim

PARSED = recording("frameworks/ds_configs_parsed.json.gz")
PLAIN_IN_MEANING = ("5e8", "15099494.4", "'cpu_offload': True")


def figures_of(job):
    zero, training = job.options.zero_optimization, job.settings.training
    return zero.model_dump() | {
        "overlap_comm": zero.overlaps,
        "offload_optimizer": zero.offload_optimizer.device,
        "offload_param": zero.offload_param.device,
        "world": job.cluster.ranks,
        "bf16": job.precision.parameter == "bf16",
        "fp16": job.precision.parameter == "fp16",
        "gradient_clipping": job.settings.optimizer.clip_norm,
        "micro_batch": training.micro_batch,
        "gradient_accumulation_steps": training.accumulation,
    }


def assert_agrees(job, parsed):
    ours = figures_of(job)
    shared = ours.keys() & parsed.keys()
    assert len(shared) > 20
    assert {key: ours[key] for key in shared} == {key: parsed[key] for key in shared}


@pytest.mark.parametrize("name", PARSED["files"])
def test_a_file(name, cli, tmp_path):
    recorded, path = PARSED["files"][name], tmp_path / "run.yaml"
    flag = "--accelerate" if name.endswith(".yaml") else "--deepspeed"
    started = cli(
        "init", "--model", "llama-3-8b", flag, DATA / "frameworks/ds_configs" / name, "-o", path
    )
    assert started.status == 0
    parsed, trainer = recorded.get("deepspeed_alone"), {}
    if filled := recorded.get("after_trainer"):
        parsed, trainer = filled["parsed"], {"training.micro_batch": 2, "training.accumulation": 4}
        trainer["training.precision"] = "bf16-master"  # The recorded Trainer was given bf16.
    if "error" in parsed:
        assert "DeepSpeed will not start" in started.err
    else:
        assert_agrees(layout_of(zsim.load(path, trainer)).job, parsed)


@pytest.mark.parametrize(
    "probe", PARSED["probes"], ids=lambda probe: str(probe["zero_optimization"])
)
def test_a_probe(probe):
    sharding = {
        "framework": "deepspeed",
        "options": {"zero_optimization": probe["zero_optimization"]},
    }
    data = scenario({"parameters": 1000}, 8, sharding=sharding)
    if "error" not in probe["parsed"]:
        assert_agrees(layout_of(data).job, probe["parsed"])
    elif any(text in str(sharding) for text in PLAIN_IN_MEANING):
        assert "DeepSpeed will not start" in layout_of(data).job.remarks.warnings[0]
    else:
        with pytest.raises(zsim.ScenarioError, match="zero_optimization"):
            layout_of(data)


@pytest.mark.parametrize(
    ("framework", "options", "message"),
    [
        ("ddp", {"bucket_cap": 5}, "did you mean 'bucket_cap_mb'"),
        ("fsdp", {"ignored_params": ["a"]}, "does not model"),
        ("megatron", {"overlap_grad_reduc": True}, "did you mean 'overlap_grad_reduce'"),
        ("deepspeed", {"amp": {"enabled": True}}, "which DeepSpeed has removed"),
        (
            "deepspeed",
            {"train_micro_batch_size_per_gpu": 2},
            "is 3 here, but the ds_config makes it 2",
        ),
    ],
)
def test_refusals(framework, options, message):
    with pytest.raises(zsim.ScenarioError, match=message):
        layout_of(
            scenario(
                sharding={"framework": framework, "options": options}, training={"micro_batch": 3}
            )
        )


def test_an_option_that_does_nothing_gets_a_note():
    options = {"zero_optimization": {"stage": 2, "allgather_bucket_size": 5}}
    notes = layout_of(
        scenario(sharding={"framework": "deepspeed", "options": options})
    ).job.remarks.notes
    assert notes[0].startswith("allgather_bucket_size has no effect")


def test_set_reaches_into_a_ds_config_file_and_null_adds_nothing(saved):
    saved({"zero_optimization": {"stage": 2, "reduce_bucket_size": 7}}, "ds.json")
    path = saved(scenario(sharding={"framework": "deepspeed", "options": "ds.json"}))
    key = "sharding.options.zero_optimization.stage"
    zero = layout_of(zsim.load(path, {key: 3})).job.options.zero_optimization
    assert (zero.stage, zero.reduce_bucket_size) == (3, 7)
    bare = scenario(sharding={"framework": "deepspeed"})
    assert zsim.load(bare, {key: None}).data == bare
