"""LLaMA-Factory's rules, from the source of 0.9.5."""

import json
from pathlib import Path

import pytest

import zsim
from tests.jobfiles.fine_tuners import MODEL, gaps, peak, values, written
from zsim.simulation.prepare import prepare

RECORDED = Path(__file__).parents[1] / "data/keys"
FULL, FREEZE = "finetuning_type: full\n", "finetuning_type: freeze\n"
ZERO3 = 'deepspeed: {"zero_optimization": {"stage": 3}}\n'
MEGATRON = FULL + "tensor_model_parallel_size: 2\nuse_distributed_optimizer: true\n"
ALLOCATOR = "cluster.device.allocator"


@pytest.fixture
def read(saved):
    def load(text, model=MODEL, ranks=4):
        head = f"model_name_or_path: {model}\ntemplate: t\ndataset: d\nbf16: true\n"
        return zsim.load(saved(head + text, "job.yaml"), {"cluster.ranks": ranks})

    return load


RULES = [
    ("", {"data.batching": "pad", "training.precision": "bf16-autocast", ALLOCATOR: "expandable"}),
    ("stage: pt", {"data.batching": "pack"}),
    ("stage: pt\npacking: false", {"data.batching": "pad"}),
    ("stage: dpo\npacking: true", {"data.batching": "pad", "training.loss": "log-probs"}),
    ("neat_packing: true", {"data.batching": "pack"}),
    ("stage: kto\nlora_dropout: 0.1", {"model.lora.dropout": 0, "model.lora.reference_pass": True}),
    ("stage: rm", {"model.head.labels": 1, "training.micro_batch": 16}),
    (FULL + "stage: rm", {"model.head.keeps_logits": True}),
    (FULL + "pure_bf16: true", {"training.precision": "bf16-true"}),
    ("pure_bf16: true", {"training.precision": "bf16-autocast"}),
    (FULL + "use_asft_loss: true", {"model.reference": True}),
    ("resize_vocab: true", {"model.lora.modules_to_save": ["embed_tokens", "lm_head"]}),
    ("quantization_bit: 4\nupcast_layernorm: true", {"model.upcast": ["*norm*"]}),
    ("val_size: 0.1\neval_strategy: steps", {"evaluation.micro_batch": 8}),
    (MEGATRON, {"sharding.framework": "megatron", "parallel.tensor": 2, "sharding.stage": 1}),
    (MEGATRON, {"training.recompute": "none", "training.precision": "bf16-master"}),
    (MEGATRON + "recompute_granularity: full", {"training.recompute": "full"}),
]


@pytest.mark.parametrize(("text", "expected"), RULES)
def test_a_rule(text, expected, read):
    scenario = read(text)
    assert values(scenario, expected) == expected
    prepare(scenario)


@pytest.mark.parametrize(
    ("launch", "expected"),
    [
        ("NPROC_PER_NODE=1 llamafactory-cli train", None),
        ("FORCE_TORCHRUN=1 NPROC_PER_NODE=1 llamafactory-cli train", "expandable"),
        ("OPTIM_TORCH=0 NPROC_PER_NODE=2 llamafactory-cli train", None),
        ("torchrun --nproc_per_node 2 src/train.py", None),
    ],
)
def test_only_its_own_launcher_turns_on_expandable_segments(launch, expected, read, saved):
    read("")
    scenario = zsim.load(saved(f"{launch} job.yaml", "job.sh"))
    assert (values(scenario, [ALLOCATOR]), gaps(scenario)) == ({ALLOCATOR: expected}, {})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("loraplus_lr_ratio: 16\npissa_init: true\nimage_max_pixels: 9\nplot_loss: true", {}),
        (FULL + "use_galore: true\ngalore_rank: 8", {"use_galore": "less"}),
        (FULL + "use_adam_mini: true", {"use_adam_mini": "less"}),
        ("finetuning_type: oft", {"finetuning_type": "either"}),
        ("quantization_bit: 4\nquantization_method: bnb", {}),
        ("quantization_bit: 4\nquantization_method: hqq", {"quantization_method": "either"}),
        ("stage: ppo\nreward_model: r", {"stage": "more"}),
    ],
)
def test_a_gap_has_its_direction(text, expected, read):
    assert gaps(read(text, ranks=1)) == expected


@pytest.mark.parametrize(
    ("text", "key"),
    [
        (FULL + ZERO3 + "pure_bf16: true", "pure_bf16"),
        (FULL + "quantization_bit: 4", "quantization_bit"),
        (ZERO3 + "quantization_bit: 8", "quantization_bit"),
        ("use_galore: true", "use_galore"),
        (FULL + "use_apollo: true\napollo_layerwise: true", "apollo_layerwise"),
        ("stage: dpo\nneat_packing: true", "neat_packing"),
        ("cutoff_length: 64", "cutoff_length"),
        ("export_dir: merged", "export_dir"),
    ],
)
def test_what_does_not_train_is_refused(text, key, read):
    with pytest.raises(zsim.ScenarioError) as refusal:
        read(text)
    assert refusal.value.key == key


@pytest.mark.parametrize(
    ("text", "modules"),
    [
        ("", ["22.mlp", "23.mlp"]),
        ("freeze_trainable_layers: -1", ["0.mlp"]),
        ("freeze_trainable_layers: 3\nuse_llama_pro: true", ["7.mlp", "15.mlp", "23.mlp"]),
    ],
)
def test_freeze_tuning_trains_only_its_modules(text, modules, read):
    trained = prepare(read(f"{FREEZE}freeze_trainable_modules: mlp\n{text}")).model.trainable
    assert {t.name.rsplit(".", 2)[0] for t in trained} == {f"model.layers.{m}" for m in modules}


def test_a_reward_model_still_makes_logits(read):
    """TRL's value head casts the 16-bit logits to fp32, and so holds six bytes for each."""
    scenario = read("stage: rm\nper_device_train_batch_size: 1\ncutoff_len: 2048", ranks=1)
    logits = 6 * 2 * 2048 * 151_936
    extra = peak(scenario) - peak(scenario.replace({"model.head.keeps_logits": False}))
    assert 0.8 * logits < extra <= logits


@pytest.mark.parametrize(
    ("model", "text", "recorded"),
    [
        ("Qwen/Qwen2.5-1.5B-Instruct", FULL + "per_device_train_batch_size: 2", 28_665_184_256),
        (
            "Qwen/Qwen2.5-7B",
            "stage: dpo\ncutoff_len: 1024\nper_device_train_batch_size: 1",
            22_157_716_480,
        ),
    ],
)
def test_the_peak_is_the_one_recorded_on_a_mock_of_cuda(model, text, recorded, read):
    assert peak(read(text, model, ranks=1)) == pytest.approx(recorded, rel=0.01)


@pytest.mark.parametrize("framework", ["ddp", "fsdp", "fsdp1", "deepspeed"])
@pytest.mark.parametrize("text", [FULL, MEGATRON])
def test_every_written_key_is_one_of_its_own(framework, text, read):
    files = (RECORDED / f"{name}.json" for name in ("llamafactory", "trainer"))
    known = {key for file in files for key in json.loads(file.read_text())["keys"]}
    training = {"kernels": "fused", "loss": "fused", "attention": "flash2", "precision": None}
    changes = {f"training.{key}": value for key, value in training.items()}
    changes |= {"parallel": None, "sharding": {"framework": framework}}
    assert written(read(text), changes).keys() - known == set()
