"""Job files in each tool's style, against the values that their tools' sources give."""

import json
import re
from pathlib import Path

import pytest
from ruamel.yaml import YAML

import zsim
from zsim.jobfiles.launch.settings import launch_settings
from zsim.jobfiles.planned import flat_settings
from zsim.simulation.prepare import prepare

JOBS = Path(__file__).parents[1] / "data/jobs"
CASES = {case["id"]: case for case in json.loads((JOBS / "cases.json").read_text())}
FLAGS = {"--ranks": "cluster.ranks", "--model": "model", "--device": "cluster.device"}


def overrides_of(case):
    words = case["arguments"]
    return {FLAGS[flag]: value for flag, value in zip(words[::2], words[1::2], strict=True)}


def loaded(name):
    return zsim.load(JOBS / CASES[name]["file"], overrides_of(CASES[name]))


def value_at(data, key):
    for part in key.split("."):
        data = data.get(part) if isinstance(data, dict) else None
    return data


@pytest.mark.parametrize("name", CASES)
def test_each_value_is_read(name):
    scenario, case = loaded(name), CASES[name]
    assert {key: value_at(scenario.data, key) for key in case["expected"]} == case["expected"]
    own = [t for t in prepare(scenario).model.tensors if "lora_" not in t.name]
    assert sum(t.elements for t in own) == pytest.approx(case["parameters"], rel=1e-3)


def test_init_marks_every_value_and_means_what_run_means(cli, tmp_path):
    job, path = JOBS / CASES["llamafactory-dpo"]["file"], tmp_path / "new/run.yaml"
    assert cli("init", "--from", job, "--ranks", 8, "-o", path).status == 0
    values = path.read_text().partition("\ngaps:")[0]
    lines = [line for line in values.splitlines()[2:] if not line.startswith("#")]
    assert all(re.search(":$|# (read|derived|assumed)", line) for line in lines)
    assert "--device names another" in path.read_text()
    assert YAML(typ="safe").load(path)["model"]["reference"] is True
    assert flat_settings(prepare(zsim.load(path))) == flat_settings(
        prepare(loaded("llamafactory-dpo"))
    )


@pytest.mark.parametrize("name", CASES)
def test_an_unchanged_plan_changes_no_line(name):
    launch, job = launch_settings(loaded(name)), JOBS / CASES[name]["file"]
    assert (launch.files[job.name], launch.differences) == (job.read_text(), {})
    assert "already" in launch.text


def batch(micro_batch, accumulation):
    return {"training.micro_batch": micro_batch, "training.accumulation": accumulation}


def sharding(framework, precision="bf16-master", **options):
    section = {"framework": framework, "options": options}
    return {"sharding": section, "training.precision": precision, "checkpoint.mode": None}


ZERO = sharding("deepspeed", zero_optimization={"stage": 3, "reduce_bucket_size": 12345678})
FSDP = sharding("fsdp", reshard_after_forward=False)
FSDP_WITH_ENDS = sharding("fsdp", reshard_after_forward=False, wrap="blocks-and-ends")
DDP = sharding("ddp", "bf16-autocast", bucket_cap_mb=200)
NONE, FULL = {"training.recompute": "none"}, {"training.recompute": "full"}
FUSED = {"training.loss": "fused", "training.kernels": "fused"}
NO_LIGER = {"training.loss": "full", "training.kernels": "hub"}
STAGE = {"sharding.stage": 3, "sharding.options.zero_optimization.stage": 3}


def mesh(**degrees):
    return {f"parallel.{name}": degree for name, degree in ({"layers": None} | degrees).items()}


PLANS = [
    ("hf-recipe-zero3", batch(8, 1) | NONE | {"training.kernels": "fused"}),
    ("hf-recipe-zero3", FSDP_WITH_ENDS | {"training.recompute": 0.5}),
    ("hf-recipe-zero3", ZERO | {"cluster.ranks": 32}),
    ("hf-torchrun-zero2", batch(2, 4) | NONE | STAGE),
    ("hf-torchrun-zero2", FSDP_WITH_ENDS | NO_LIGER | {"cluster.ranks": 8}),
    ("hf-torchrun-zero2", DDP),
    ("hf-recipe-zero3", DDP),
    ("hf-accelerate-qlora", batch(4, 4) | {"sharding.options.sharding_strategy": "SHARD_GRAD_OP"}),
    ("hf-accelerate-qlora", FSDP_WITH_ENDS | NONE),
    ("hf-accelerate-qlora", ZERO),
    ("llamafactory-lora", ZERO | NONE | FUSED | batch(1, 12)),
    ("llamafactory-full-zero3", FSDP | batch(2, 6)),
    ("llamafactory-dpo", STAGE | batch(2, 8)),
    ("axolotl-qlora", NONE | batch(1, 6) | {"training.loss": "chunked"}),
    ("axolotl-qlora", FSDP | FUSED),
    ("axolotl-fsdp2-fp8", NONE | mesh(context=4) | batch(1, 16)),
    ("axolotl-fsdp2-fp8", ZERO | mesh(context=1)),
    ("axolotl-fsdp1-lora", FSDP | FULL | FUSED),
    ("megatron-70b", FULL | mesh(tensor=8, context=1, pipeline=2, virtual_stages=2) | batch(2, 32)),
    ("megatron-70b", mesh(pipeline=1, virtual_stages=1) | {"training.recompute": 0.25}),
    ("megatron-70b", mesh(virtual_stages=3) | {"sharding.options.overlap_p2p_comm": False}),
    ("megatron-moe-slurm", NONE | mesh(tensor=2, sequence=True, virtual_stages=2, expert=4)),
    ("megatron-swift-moe", NONE | mesh(pipeline=4, expert=4) | {"cluster.ranks": 32}),
    ("torchtitan-8b", mesh(tensor=2, pipeline=2, schedule="zero-bubble-v") | batch(1, 32) | FULL),
    ("torchtitan-8b", {"sharding.shard_group": 4, "training.recompute": 0.5} | mesh(context=2)),
    ("torchtitan-70b-pipeline", mesh(pipeline=2, virtual_stages=4) | NONE),
    (
        "torchtitan-70b-pipeline",
        mesh(pipeline=1, virtual_stages=1, tensor_overlap=False) | {"training.compile": False},
    ),
    ("torchtitan-moe", mesh(expert=4) | {"sharding.options.reshard_after_forward": False}),
]


@pytest.mark.parametrize(("name", "changes"), PLANS)
def test_reading_back_what_was_written_gives_the_plan(name, changes, saved):
    job, plan = JOBS / CASES[name]["file"], loaded(name).replace(changes)
    before, launch = job.read_bytes(), launch_settings(plan)
    written = {file: saved(text, f"out/{file}") for file, text in launch.files.items()}
    read = zsim.load(written[job.name], overrides_of(CASES[name]))
    assert flat_settings(prepare(read)) == flat_settings(prepare(plan))
    assert launch.exact
    assert job.read_bytes() == before
