"""ms-swift's two commands. The expected values are from its argument classes and trainers."""

import json
import re
from pathlib import Path

import pytest

import zsim
from zsim.jobfiles.launch.settings import launch_settings

KEYS = Path(__file__).parents[1] / "data/keys"
MODEL = "Qwen/Qwen2.5-0.5B-Instruct"
FLAGS = f"--model {MODEL} --dataset d.jsonl --max_length 256"
SWIFT, MEGATRON = (f"NPROC_PER_NODE=4 {command} sft {FLAGS}" for command in ("swift", "megatron"))
RLHF = SWIFT.replace("sft", "rlhf")
YAML = f"model: {MODEL}\ndataset: d.jsonl\nmax_length: 256\n"
LAYERS, HIDDEN, KEY_WIDTH, FFN, VOCABULARY = 24, 896, 128, 4864, 151_936


@pytest.fixture
def read(saved):
    saved(YAML + "train_type: full\nENV: {NPROC_PER_NODE: 2}\n", "arguments.yaml")

    def load(text, **given):
        return zsim.load(saved(text, "job.yaml" if text.startswith("model") else "job.sh"), given)

    return load


def value_at(data, key):
    for name in key.split("."):
        data = data.get(name) if isinstance(data, dict) else None
    return data


RULES = [
    (SWIFT, {"model.lora.rank": 8, "training.accumulation": 4, "data.batching": "pad"}),
    (f"{SWIFT} --train_type full", {"model.lora": None, "training.precision": "bf16-true"}),
    (f"{SWIFT} --tuner_type full --torch_dtype float32", {"training.precision": "fp16-autocast"}),
    (f"{SWIFT} --attn_impl flash_attn --packing true", {"training.attention": "flash2"}),
    (f"{SWIFT} --attn_impl flash_attn --padding_free true", {"data.batching": "padding-free"}),
    (
        f"{SWIFT} --sequence_parallel_size 2 --deepspeed zero3",
        {"parallel.context": 2, "training.accumulation": 4, "sharding.stage": 3},
    ),
    (
        f"{SWIFT} --fsdp fsdp2 --gradient_checkpointing false",
        {"sharding.framework": "fsdp", "training.recompute": "full"},
    ),
    (f"{SWIFT} --quant_bits 4", {"model.frozen_dtype": None}),
    (f"{SWIFT} --quant_method bnb --quant_bits 4", {"model.frozen_dtype": "nf4"}),
    (
        f"{SWIFT} --target_modules all-linear all-embedding",
        {"model.lora.targets": ["all-linear", "embed_tokens"], "checkpoint.timeout": 18_000_000},
    ),
    ("NPROC_PER_NODE=2 megatron sft --load Qwen2.5-7B-Instruct-mcore", {"model": "qwen2.5-7b"}),
    (f"{SWIFT} --num_labels 3", {"model.head.labels": 3}),
    (SWIFT, {"evaluation": None}),
    (f"{SWIFT} --split_dataset_ratio 0.01", {"evaluation.micro_batch": 1}),
    (
        f"{SWIFT} --tuner_type full --freeze_parameters model.embed_tokens model.layers.1.",
        {"model.frozen": ["model.embed_tokens.*", "model.layers.1.*"]},
    ),
    (f"{RLHF} --tuner_type full", {"model.reference": True, "training.micro_batch": 2}),
    (f"{RLHF} --rlhf_type rm", {"model.head.labels": 1, "model.lora.reference_pass": None}),
    (f"CUDA_VISIBLE_DEVICES=0,1 swift sft {FLAGS}", {"parallel.pipeline": 2, "cluster.ranks": 2}),
    (
        f"CUDA_VISIBLE_DEVICES=0,1,2,3 NPROC_PER_NODE=2 swift sft {FLAGS}",
        {"parallel.pipeline": 2, "cluster.ranks": 4, "training.accumulation": 8},
    ),
    ("swift sft arguments.yaml", {"cluster.ranks": 2, "model.lora": None}),
    ("swift sft --config arguments.yaml --max_length 64", {"training.sequence_length": 64}),
    (f"torchrun --nproc_per_node 2 swift/cli/sft.py {FLAGS}", {"model.lora.rank": 8}),
    (f"torchrun --nproc_per_node 2 -m swift.cli._megatron.pt {FLAGS}", {"sharding.stage": 1}),
    (
        YAML + "micro_batch_size: 2\ntrain: {gpus: 4, tuner_type: lora, lora_rank: 4}\n",
        {"cluster.ranks": 4, "sharding.framework": "megatron", "model.lora.rank": 4},
    ),
    (
        YAML + "tuner_type: lora\nuse_ray: true\ndevice_groups: {a: {ranks: 'list(range(2, 8))'}}",
        {"cluster.ranks": 6},
    ),
    (MEGATRON, {"data.batching": "padding-free", "training.eager_kernels": ["rotary"]}),
    (
        f"{MEGATRON} --train_type lora --save_interval 20 --no_save_rng true --log_interval 1",
        {"model.lora.rank": 8, "checkpoint.interval": "20 steps"},
    ),
]


@pytest.mark.parametrize(("text", "expected"), RULES)
def test_a_job_is_read_as_ms_swift_runs_it(read, text, expected):
    data = read(text).data
    assert {key: value_at(data, key) for key in expected} == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{SWIFT} --packing true", "needs --attn_impl flash_attn"),
        (f"{SWIFT} --fsdp fsdp2 --deepspeed zero2", "deepspeed is on too"),
        (f"CUDA_VISIBLE_DEVICES=0,1 swift sft {FLAGS} --deepspeed zero2", "NPROC_PER_NODE"),
        (f"{SWIFT} --tuner_type full --torch_dtype float16", "cannot unscale fp16"),
        (f"{SWIFT} --lora_rnak 4", "did you mean lora_rank"),
    ],
)
def test_a_job_that_ms_swift_stops_is_refused(read, text, message):
    with pytest.raises(zsim.ScenarioError, match=message):
        read(text)


@pytest.mark.parametrize(
    ("text", "key", "memory"),
    [
        (SWIFT, "use_logits_to_keep", "less"),
        (f"{RLHF} --rlhf_type grpo", "rlhf_type", "more"),
        (f"{SWIFT} --tuner_type vera", "tuner_type", "either"),
        (f"{SWIFT} --tuner_type full --use_galore true", "use_galore", "less"),
        (f"{MEGATRON} --num_layers 2", "num_layers", "either"),
    ],
)
def test_what_is_not_modelled_is_a_gap(read, text, key, memory):
    assert (key, memory) in {(gap["key"], gap["memory"]) for gap in read(text).data["gaps"]}


def test_megatron_s_names_get_one_adapter_for_each_fused_matrix(read):
    names = "--target_modules linear_qkv linear_fc1 --modules_to_save output_layer"
    result = zsim.simulate(read(f"{MEGATRON} --tuner_type lora {names}"))
    block = 8 * (2 * HIDDEN + 2 * KEY_WIDTH) + 8 * (HIDDEN + 2 * FFN)
    assert result.trainable_parameters == LAYERS * block + VOCABULARY * HIDDEN


def test_experts_under_megatron_have_adapters_of_the_stated_rank(read):
    flags = "--model Qwen/Qwen3-30B-A3B --tuner_type lora --lora_rank 32 --global_batch_size 4"
    attention, expert = (2048 + 5120) + (4096 + 2048), (2048 + 2 * 768) + (768 + 2048)
    expected = 48 * 32 * (attention + 128 * expert)
    assert zsim.simulate(read(f"{MEGATRON} {flags}")).trainable_parameters == expected


def sharding(framework, **rest):
    return {"sharding": {"framework": framework, **rest}, "training.precision": "bf16-master"}


@pytest.mark.parametrize(
    ("script", "changes"),
    [
        (SWIFT, sharding("fsdp")),
        (f"{SWIFT} --gradient_checkpointing false", sharding("fsdp")),
        (f"{SWIFT} --deepspeed zero2", sharding("fsdp")),
        (f"{SWIFT} --fsdp fsdp2", {"training.recompute": "none"}),
        (f"{SWIFT} --fsdp fsdp2", sharding("deepspeed", stage=2)),
        (f"{SWIFT} --deepspeed zero2", {"training.attention": "flash2", "parallel.context": 2}),
        (
            f"CUDA_VISIBLE_DEVICES=0,1,2,3 {SWIFT}",
            {"cluster.ranks": 2, "cluster.ranks_per_node": 2},
        ),
        (MEGATRON, {"parallel.tensor": 2, "parallel.sequence": True, "training.recompute": "none"}),
        (MEGATRON, {"parallel.pipeline": 2, "parallel.virtual_stages": 2}),
        (MEGATRON, {"sharding.options.optimizer_cpu_offload": True, "training.recompute": "full"}),
    ],
)
def test_a_plan_is_written_in_recorded_keys_and_reads_back(read, script, changes):
    launch = launch_settings(read(script).replace(changes))
    tables = ["swift_megatron"] if script == MEGATRON else ["swift", "trainer"]
    known = {
        key for name in tables for key in json.loads((KEYS / f"{name}.json").read_text())["keys"]
    }
    assert set(re.findall(r"--(\w+)", launch.files["job.sh"])) <= known
    assert (launch.tool, launch.differences) == ("ms-swift", {})
