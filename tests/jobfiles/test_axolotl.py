"""axolotl's rules, from the source of 0.21."""

import json
from pathlib import Path

import pytest

import zsim
from tests.jobfiles.fine_tuners import MODEL, gaps, peak, values, written
from zsim.simulation.prepare import prepare

KEYS = json.loads((Path(__file__).parents[1] / "data/keys/axolotl.json").read_text())["keys"]
LORA = "adapter: lora\nlora_r: 4\nlora_target_linear: true\nlora_mlp_kernel: false\n"
QLORA = LORA.replace(": lora", ": qlora") + "load_in_4bit: true\n"
FSDP = "fsdp_version: 2\nfsdp_config: {auto_wrap_policy: TRANSFORMER_BASED_WRAP}\n"
CUT = "plugins: [axolotl.integrations.cut_cross_entropy.CutCrossEntropyPlugin]\n"
ZERO3 = "deepspeed: deepspeed_configs/zero3_bf16.json\n"
EVALUATES = "val_set_size: 0.1\nevals_per_epoch: 2\nmicro_batch_size: 3\n"
TWICE = "gradient_checkpointing: true\nfsdp_config: {activation_checkpointing: true}\n"
UPCAST = ["*embed_tokens*", "*lm_head*", "*norm*"]


@pytest.fixture
def read(saved):
    def load(text, model=MODEL, ranks=4):
        return zsim.load(
            saved(f"base_model: {model}\n{text}", "job.yaml"), {"cluster.ranks": ranks}
        )

    return load


RULES = [
    ("", {"model.upcast": UPCAST, "training.precision.moments": "bf16", "data.batching": "pad"}),
    ("", {"cluster.device.allocator": "expandable", "evaluation": None}),
    ("sdp_attention: true", {"model.upcast": UPCAST}),
    ("flash_attention: true", {"model.upcast": None, "training.precision": "bf16-true"}),
    ("flex_attention: true", {"model.upcast": None}),
    (CUT, {"model.upcast": None, "training.loss": "fused"}),
    (CUT + "rl: dpo", {"training.loss": "full", "training.micro_batch": 2}),
    ("bf16: false", {"model.upcast": None, "training.precision": "fp32"}),
    (FSDP, {"training.precision": "bf16-true", "model.upcast": None}),
    (TWICE + "activation_offloading: true", {"training.recompute": "full"}),
    (FSDP + LORA, {"training.precision": "bf16-master"}),
    (ZERO3, {"training.precision": "bf16-master", "sharding.stage": 3}),
    ("reinit_weights: true", {"training.precision": "bf16-autocast"}),
    (LORA, {"training.precision": "bf16-autocast", "model.upcast": None}),
    (LORA + "lora_modules_to_save: [lm_head]", {"model.upcast": ["*.lora_[AB]*"]}),
    (LORA + "load_in_4bit: true", {"model.frozen_dtype": None}),
    (LORA + "rl: dpo\nlora_dropout: 0.1", {"model.lora.dropout": 0}),
    (
        QLORA + "bnb_config_kwargs: {bnb_4bit_use_double_quant: false}",
        {"model.double_quantization": False},
    ),
    ("sample_packing: true", {"data.batching": "pack"}),
    ("pad_to_sequence_len: true", {"data.batching": "pad-full"}),
    ("pad_to_sequence_len: true\nrl: orpo", {"data.batching": "pad", "model.reference": None}),
    ("batch_flattening: true", {"data.batching": "padding-free"}),
    ("pretraining_dataset: [{path: d}]", {"data.batching": "pack"}),
    ("batch_size: 4\nmicro_batch_size: 1", {"training.accumulation": 1}),
    (
        "reward_model: true",
        {"model.head.labels": 1, "training.micro_batch": 2, "data.batching": "pad-full"},
    ),
    ("process_reward_model: true", {"model.head.labels": 2, "training.micro_batch": 1}),
    (EVALUATES, {"evaluation.micro_batch": 3}),
    (EVALUATES + "eval_batch_size: 5", {"evaluation.micro_batch": 5}),
    ("val_set_size: 0\nevals_per_epoch: 2", {"evaluation": None}),
    ("num_epochs: 2.5\ngroup_by_length: true", {"data.epochs": 3, "data.grouped": True}),
    (FSDP + "dp_replicate_size: 2", {"sharding.shard_group": 2}),
    ("optimizer: adopt_adamw", {"optimizer.name": "adamw", "optimizer.implementation": "foreach"}),
]


@pytest.mark.parametrize(("text", "expected"), RULES)
def test_a_rule(text, expected, read):
    scenario = read(text)
    assert values(scenario, expected) == expected
    prepare(scenario)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("test_value: 1\ngptq_groupsize:\nlora_model_dir:\nrelora_steps: 9\nwandb_name: a", {}),
        ("model_config: {output_router_logits: true}\nspecial_tokens: {pad_token: a}", {}),
        ("model_config: {num_hidden_layers: 2}", {"model_config.num_hidden_layers": "either"}),
        ("adapter: lora\nlora_r: 4", {"lora_mlp_kernel": "less"}),
        ("adapter: lora\nlora_r: 4\nload_in_8bit: true", {}),
        ("tiled_mlp: true\noptimizer: dion", {"tiled_mlp": "less", "optimizer": "less"}),
        ("gradient_checkpointing: offload", {"gradient_checkpointing": "less"}),
        ("plugins: [axolotl.integrations.spectrum.SpectrumPlugin]", {"plugins": "less"}),
        ("plugins: [mine.Plugin]", {"plugins": "either"}),
        ("do_causal_lm_eval: true", {}),
        ("do_causal_lm_eval: true\neval_batch_size: 512", {"do_causal_lm_eval": "more"}),
        (LORA + "unfrozen_parameters: [^lm_head.*]", {"unfrozen_parameters": "less"}),
    ],
)
def test_a_gap_has_its_direction_and_its_extremes_can_be_simulated(text, expected, read):
    scenario = read(text)
    assert gaps(scenario) == expected
    for gap in scenario.data["gaps"]:
        for extreme in gap.get("extremes", ()):
            prepare(scenario.replace(extreme))


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("load_in_4bit: true", "load_in_4bit"),
        ("adapter: qlora", "adapter"),
        (TWICE, "fsdp_config.activation_checkpointing"),
        ("rl: dpo\nsample_packing: true", "sample_packing"),
        (FSDP + ZERO3, "deepspeed"),
        (FSDP + "optimizer: adamw_bnb_8bit", "optimizer"),
        (FSDP + QLORA + "rl: dpo", "load_in_4bit"),
        (ZERO3 + "optimizer: muon", "optimizer"),
        ("activation_offloading: true", "activation_offloading"),
        ("chunked_cross_entropy: true\ncut_cross_entropy: true", "chunked_cross_entropy"),
        (LORA + "tensor_parallel_size: 2", "adapter"),
        ("unfrozen_parameters: ['(']", "unfrozen_parameters"),
    ],
)
def test_what_axolotl_refuses_is_refused(text, key, read):
    with pytest.raises(zsim.ScenarioError) as refusal:
        read(text)
    assert refusal.value.key == key


def test_only_what_a_pattern_matches_is_trained(read):
    """A range of rows leaves the whole tensor its gradient."""
    patterns = ["^model.embed_tokens.weight$[:32]", "model.layers.2[23]+.mlp.down"]
    trained = prepare(read(f"unfrozen_parameters: {patterns}")).model.trainable
    down = [f"model.layers.{n}.mlp.down_proj.weight" for n in (22, 23)]
    assert [tensor.name for tensor in trained] == ["model.embed_tokens.weight", *down]


def test_targets_inside_a_vision_model_find_the_language_model(read):
    pattern = r"model.language_model.layers.[\d]+.(mlp|self_attn).(up|q)_proj"
    job = prepare(read(f"adapter: lora\nlora_r: 4\nlora_target_modules: '{pattern}'"))
    assert len(job.model.trainable) == 24 * 2 * 2


def test_the_peak_of_a_full_fine_tune_is_the_recorded_one(read):
    """axolotl 0.19 reached 30,558,801,408 bytes on a mock of CUDA."""
    text = "sequence_len: 2048\nmicro_batch_size: 2\ngradient_checkpointing: true\n"
    scenario = read(text + "sdp_attention: true", "meta-llama/Llama-3.2-3B", ranks=1)
    assert peak(scenario) == pytest.approx(30_558_801_408, rel=0.01)


def test_fsdp2_gets_an_8_bit_optimizer_that_can_update_its_shards(read):
    keys = written(read("optimizer: adamw_bnb_8bit"), {"sharding": "fsdp"})
    assert keys["optimizer"] == "adamw_torch_8bit"


def test_fsdps_keys_do_not_follow_a_job_to_deepspeed(read):
    scenario = read(FSDP + "fp8: true\nfp8_enable_fsdp_float8_all_gather: true")
    changes = {"sharding": {"framework": "deepspeed", "stage": 2}, "checkpoint": None}
    keys = written(scenario, changes | {"training.precision": "bf16-master"})
    assert [key for key in keys if "fsdp" in key] == []


@pytest.mark.parametrize("framework", ["ddp", "fsdp", "deepspeed"])
def test_every_written_key_is_one_of_axolotls(framework, read):
    training = {"kernels": "fused", "loss": "fused", "recompute": "full", "attention": "flash2"}
    changes = {f"training.{key}": value for key, value in training.items()}
    changes |= {"training.precision": None, "training.accumulation": 4, "sharding": framework}
    assert written(read("sdp_attention: true"), changes).keys() - KEYS.keys() == set()


@pytest.mark.parametrize(
    ("flags", "ranks"),
    [("--launcher python", 1), ("--launcher torchrun -- --nproc_per_node=4 --nnodes=2", 8)],
)
def test_the_ranks_are_those_that_its_launcher_is_given(flags, ranks, read, saved):
    read("")
    scenario = zsim.load(saved(f"axolotl train job.yaml {flags}", "job.sh"))
    assert (scenario.data["cluster"]["ranks"], gaps(scenario)) == (ranks, {})
