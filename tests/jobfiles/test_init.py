import re

import pytest
from support import layout_of

import zsim


@pytest.fixture
def started(cli, saved, tmp_path):
    def start(accelerate):
        config = saved(
            {"num_processes": 16, "num_machines": 4, "mixed_precision": "bf16"} | accelerate,
            "a.yaml",
        )
        run = cli(
            "init", "--model", "gpt2", "--accelerate", config, "-o", tmp_path / "new/run.yaml"
        )
        return layout_of(tmp_path / "new/run.yaml") if run.status == 0 else run

    return start


def test_every_value_says_where_it_came_from_and_nothing_is_overwritten(cli, tmp_path):
    path = tmp_path / "run.yaml"
    assert cli("init", "--model", "gpt2", "--ranks", 4, "-o", path).status == 0
    values = [line for line in path.read_text().splitlines()[2:] if not re.search("^#|:$", line)]
    assert all(re.search("# (read|derived|assumed)", line) for line in values)
    assert len(zsim.simulate(path).ranks) == 4
    assert "--force" in cli("init", "--model", "gpt2", "-o", path).err
    assert cli("init", "--model", "no-such-model", "-o", path, "--force").status == 2
    assert len(zsim.simulate(path).ranks) == 4
    assert cli("init", "--model", "gpt2", "--ranks", 2, "-o", path, "--force").status == 0
    assert len(zsim.simulate(path).ranks) == 2


def test_multi_gpu_is_ddp_under_autocast(started):
    job = started({"distributed_type": "MULTI_GPU"}).job
    assert (job.settings.sharding.framework, job.precision.name) == ("ddp", "bf16-autocast")
    assert (job.cluster.ranks, job.cluster.ranks_per_node) == (16, 4)


@pytest.mark.parametrize(
    ("config", "group", "reshards"),
    [
        ({"fsdp_version": 2, "fsdp_reshard_after_forward": True}, 16, None),
        ({"fsdp_version": 2, "fsdp_reshard_after_forward": False}, 16, False),
        ({"fsdp_sharding_strategy": "HYBRID_SHARD"}, 4, "FULL_SHARD"),
        ({"fsdp_sharding_strategy": 5}, 4, "SHARD_GRAD_OP"),
        ({"fsdp_version": 1, "fsdp_reshard_after_forward": "NO_SHARD"}, 1, "FULL_SHARD"),
    ],
)
def test_fsdp_strategies(config, group, reshards, started):
    layout = started(
        {
            "distributed_type": "FSDP",
            "fsdp_config": config | {"fsdp_activation_checkpointing": True},
        }
    )
    option = "reshard_after_forward" if config.get("fsdp_version") == 2 else "sharding_strategy"
    assert (layout.shard_group.size, getattr(layout.job.options, option)) == (group, reshards)
    assert layout.job.workload.recompute == "full"


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"distributed_type": "MEGATRON_LM"}, "distributed_type"),
        ({"zero_optimization": {"stage": 2}}, "use --deepspeed"),
        ({"distributed_type": "NO", "mixed_precision": "fp4"}, "mixed_precision"),
        (
            {"distributed_type": "FSDP", "parallelism_config": {"parallelism_config_tp_size": 2}},
            "fsdp1 has no tensor parallelism",
        ),
        (
            {
                "distributed_type": "DEEPSPEED",
                "deepspeed_config": {"deepspeed_config_file": "gone.json"},
            },
            "gone.json",
        ),
    ],
)
def test_what_cannot_be_simulated_is_refused(config, message, started):
    run = started(config)
    assert run.status == 2
    assert message in run.err
