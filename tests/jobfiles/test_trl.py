"""Trainer's and TRL's jobs. The rules are from transformers 5.27's source and TRL 1.20's."""

import json
import shlex
from pathlib import Path

import pytest

import zsim
from zsim.jobfiles.launch.settings import launch_settings

DATA = Path(__file__).parents[1] / "data"
MODEL = "Qwen/Qwen2.5-0.5B-Instruct"
RECIPE = f"model_name_or_path: {MODEL}\n"
SFT = RECIPE + "packing: true\n"
COMMAND = f"trl sft --model_name_or_path {MODEL} --packing"
SCRIPT = f"python train.py --model_name_or_path {MODEL} --model_max_length 512 --bf16"


@pytest.fixture
def read(saved):
    def load(text, name=None, ranks=1):
        name = name or ("job.yaml" if "model_name_or_path:" in text else "job.sh")
        return zsim.load(saved(text, f"recipes/{name}"), {"cluster.ranks": ranks} if ranks else {})

    return load


def value_at(data, key):
    for name in key.split("."):
        data = data.get(name) if isinstance(data, dict) else None
    return data


def gaps_of(scenario):
    return {gap["key"]: gap["memory"] for gap in scenario.data.get("gaps", ())}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (SFT, {"training.loss": "tiled", "training.kernels": "hub", "data.batching": "pack"}),
        (SFT + "use_liger_kernel: true", {"training.loss": "tiled", "training.kernels": "fused"}),
        (SFT + "label_smoothing_factor: 0.1", {"training.loss": "smoothed"}),
        (SFT + "max_seq_length: 64", {"training.loss": "full", "training.kernels": None}),
        (SFT + "torch_dtype: bfloat16\nuse_liger: true", {"training.loss": "fused"}),
        (RECIPE + "beta: 0.1\ntorch_dtype: auto", {"training.loss": "log-probs"}),
        (SFT + "use_peft: true", {"model.frozen_dtype": "fp32", "model.lora.dropout": 0.05}),
        (SFT + "use_peft: true\ndtype: bfloat16", {"model.frozen_dtype": None}),
        (
            SFT + "use_peft: true\nload_in_4bit: true",
            {"model.unquantized_dtype": "fp32", "model.lora.dtype": "bf16"},
        ),
        (RECIPE + "use_peft: true\nbeta: 0.1\nlora_dropout: 0.1", {"model.lora.dropout": 0}),
        (
            SFT + "model_init_kwargs: {dtype: bfloat16, use_kernels: false}",
            {"training.precision": "bf16-true", "training.kernels": None},
        ),
        (SFT + "env: {USE_HUB_KERNELS: 0}", {"training.kernels": None}),
        (f"USE_HUB_KERNELS=NO {COMMAND}", {"training.kernels": None}),
        (
            SFT + "attn_implementation: kernels-community/vllm-flash-attn3",
            {"training.attention": "flash3"},
        ),
        (RECIPE + "padding_free: true\nloss_type: nll", {"data.batching": "padding-free"}),
        (RECIPE + "padding_free: true\nloss_type: ipo", {"data.batching": "pad"}),
        (RECIPE + "max_length: null", {"training.sequence_length": None}),
        (
            RECIPE + "num_generations: 4\nmax_prompt_length: 100\nmax_completion_length: 28",
            {"training.sequence_length": 128, "model.reference": None},
        ),
        (
            f"trl reward --model_name_or_path {MODEL} --eval_strategy epoch",
            {"model.head.labels": 1, "training.micro_batch": 16, "evaluation.micro_batch": 16},
        ),
        (
            SFT + "train_sampling_strategy: group_by_length\nnum_train_epochs: 1.5\nsave_steps: 20",
            {"data.grouped": True, "data.epochs": 2, "checkpoint.interval": "20 steps"},
        ),
        (SCRIPT, {"training.precision": "bf16-true", "data.batching": "pad"}),
        (f"{SCRIPT} --num_train_epochs $(cat n) --save_steps -1", {"data.epochs": None}),
        (
            f"{SCRIPT} --fsdp 'full_shard auto_wrap' --fsdp_transformer_layer_cls_to_wrap Block",
            {"sharding.framework": "fsdp1"},
        ),
        (f"{SCRIPT} --overwrite_output_dir", {"training.precision": "bf16-autocast"}),
        (SCRIPT.replace(MODEL, "gpt2"), {"training.precision": "bf16-autocast"}),
        (f"{SCRIPT} --bits 4 --lora_r 8", {"model.frozen_dtype": "nf4", "model.lora.rank": 8}),
        (f"{SCRIPT} --lora_enable False --lora_r 8", {"model.lora.rank": None}),
        (
            "python run_glue.py --model_name_or_path bert-base --max_seq_length 128",
            {"model.head.labels": 2, "data.batching": "pad-full"},
        ),
        (
            f'{SCRIPT} --deepspeed \'{{"zero_optimization": {{"stage": 2}}}}\' '
            "--load_best_model_at_end --eval_strategy steps",
            {"checkpoint.gather_on_save": True, "checkpoint.resume": "in-place"},
        ),
    ],
)
def test_a_rule(text, expected, read):
    data = read(text).data
    assert {key: value_at(data, key) for key in expected} == expected


def test_a_local_checkpoint_is_loaded_in_its_own_dtype(read, saved):
    sizes = {"hidden_size": 64, "num_attention_heads": 1, "num_hidden_layers": 1}
    config = {"model_type": "llama", "intermediate_size": 64, "vocab_size": 64, **sizes}
    folder = saved(config | {"torch_dtype": "float32"}, "mine/config.json").parent
    scenario = read(SCRIPT.replace(MODEL, str(folder)))
    assert scenario.data["training"]["precision"] == "bf16-autocast"


def test_trl_s_command_passes_its_counts_to_torchrun(read):
    cluster = read(f"{COMMAND} --nproc_per_node 4 --nnodes 2", ranks=None).data["cluster"]
    assert (cluster["ranks"], cluster["ranks_per_node"]) == (8, 4)


@pytest.mark.parametrize(
    ("name", "text", "sequences", "has_reference"),
    [
        ("job.yaml", "# accelerate launch scripts/dpo.py --config job.yaml\n", 2, True),
        ("job.yaml", "# DPOTrainer arguments\n", 2, True),
        ("dpo/config.yaml", "", 2, True),
        ("job.yaml", "output_dir: out/zephyr-sft-dpo\n", 2, True),
        ("orpo/config.yaml", "beta: 0.05\n", 2, False),
        ("job.yaml", "loss_type: simpo\nbeta: 2\n", 2, False),
        ("job.yaml", "desirable_weight: 1\nbeta: 0.1\n", 1, True),
        ("before_dpo.yaml", "packing: true\n", 1, False),
    ],
)
def test_a_recipe_s_trainer_is_told_by_every_clue(name, text, sequences, has_reference, read):
    scenario = read(f"{text}{RECIPE}per_device_train_batch_size: 1", name)
    assert scenario.data["training"]["micro_batch"] == sequences
    assert bool(value_at(scenario.data, "model.reference")) == has_reference
    assert "trainer" not in gaps_of(scenario)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (SFT + "warmup_steps: 3\ndataset_mixture: {datasets: [a]}\nchat_template: t", {}),
        (RECIPE, {"trainer": "more", "max_length": "less"}),
        (SFT + "optim: galore_adamw", {"optim": "less"}),
        (SFT + "optim: ademamix", {"optim": "either"}),
        (SFT + "use_peft: true\nuse_dora: true", {"use_dora": "more"}),
        (SFT + "teacher_model_name_or_path: gpt2", {"teacher_model_name_or_path": "more"}),
        (SFT + "model_init_kwargs: {device_map: auto}", {"model_init_kwargs.device_map": "either"}),
        (SFT + "gradient_checkpoiting: false", {"gradient_checkpoiting": "either"}),
        (f"{SCRIPT} --block_size 64 --lora_r 8", {"lora_r": "less"}),
    ],
)
def test_what_is_in_doubt_is_a_gap(text, expected, read):
    assert gaps_of(read(text)) == expected


def test_only_a_recipe_without_its_command_may_be_sharded_elsewhere(read):
    assert gaps_of(read(SFT, ranks=8)) == {"accelerate_config": "less"}
    assert gaps_of(read(COMMAND, ranks=8)) == {}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{COMMAND} --gradient_checkpoiting false", "did you mean gradient_checkpointing"),
        (f"{COMMAND} --bf16 --fp16", "beside bf16"),
        (f"{COMMAND} --load_in_4bit", "without adapters"),
        (f"{COMMAND} --dtype float16 --fp16", "cannot scale fp16 gradients"),
        (
            SFT + "use_liger_kernel: true\nliger_kernel_config: {fused_linear_cross_entropy: true}",
            "tiles the loss itself",
        ),
        (f"{COMMAND} --use_cpu", "trains on CPUs"),
    ],
)
def test_a_job_that_would_not_start_is_refused(text, message, read):
    with pytest.raises(zsim.ScenarioError, match=message):
        read(text)


LORA = "dtype: bfloat16\nuse_peft: true\n"
PEAKS = [
    ("Qwen/Qwen2.5-7B", "sft", 2048, 2, "use_peft: true", 33_721_945_600),
    ("meta-llama/Llama-3.2-1B", "sft", 2048, 4, "", 21_096_937_984),
    (
        "meta-llama/Llama-3.1-8B",
        "dpo",
        2048,
        2,
        LORA + "lora_target_modules: all-linear",
        21_554_000_896,
    ),
    ("Qwen/Qwen2.5-1.5B-Instruct", "reward", 1024, 4, "", 25_038_113_280),
]


@pytest.mark.parametrize(("model", "trainer", "length", "batch", "more", "recorded"), PEAKS)
def test_the_peak_is_that_of_trl_itself(model, trainer, length, batch, more, recorded, read):
    """These are `max_memory_allocated` of TRL 1.20 on a mock of CUDA, without the Hub's kernels."""
    text = f"model_name_or_path: {model}\nmax_length: {length}\n"
    scenario = read(f"{text}per_device_train_batch_size: {batch}\n{more}", f"{trainer}.yaml")
    result = zsim.simulate(scenario.replace({"training.kernels": "eager"}))
    assert result.to_dict(advice=False)["peak_bytes"] == pytest.approx(recorded, rel=0.02)


ZERO3 = {"framework": "deepspeed", "stage": 3}
ADAPTED = {"source": "qwen2.5-0.5b", "lora": {"rank": 8}}
TILED = {"loss": "tiled", "kernels": "hub"}
PLANS = {
    "ddp": ("Trainer", {"sharding": "ddp"}),
    "fsdp": (
        "Trainer",
        {"sharding": "fsdp", "training": {"recompute": 0.5, "attention": "flash2"}},
    ),
    "fsdp1": ("Trainer", {"sharding": "fsdp1", "training": {"loss": "fused", "kernels": "fused"}}),
    "zero3": ("TRL", {"sharding": ZERO3, "training": TILED}),
    "qlora": ("TRL", {"model": ADAPTED | {"frozen_dtype": "nf4"}, "training": TILED}),
    "dpo": ("TRL", {"model": {"source": "qwen2.5-0.5b", "reference": True}, "training": TILED}),
    "reward": ("TRL", {"model": ADAPTED | {"head": {"labels": 1}}}),
}


def written(plan):
    training = {"micro_batch": 2, "sequence_length": 64} | plan.get("training", {})
    scenario = {"model": "qwen2.5-0.5b", "cluster": {"ranks": 2}, "sharding": "fsdp"}
    launch = launch_settings(zsim.load(scenario | plan | {"training": training}))
    words = shlex.split(launch.files["train.sh"].replace("\\\n", " "))
    return launch, words[words.index("--nproc_per_node") + 2 :]


@pytest.mark.parametrize(("tool", "plan"), PLANS.values(), ids=PLANS)
def test_a_new_script_says_all_of_the_plan_in_one_tool_s_flags(tool, plan):
    launch, words = written(plan)
    assert (launch.tool, launch.differences) == (tool, {})
    known = set(json.loads((DATA / f"keys/{tool.lower()}.json").read_text())["keys"])
    known |= {"model_name_or_path", "block_size", "dtype", "attn_implementation"}  # run_clm.py's
    assert {word[2:] for word in words if word.startswith("--")} <= known


@pytest.mark.parametrize("name", PLANS)
def test_the_real_parser_takes_a_new_script(name, saved, tmp_path, monkeypatch):
    trl = pytest.importorskip("trl")
    launch, words = written(PLANS[name][1])
    for file, text in launch.files.items():
        saved(text, file)
    monkeypatch.chdir(tmp_path)
    configs = {"dpo": trl.DPOConfig, "reward": trl.RewardConfig}
    config = configs.get(name, trl.SFTConfig)
    own = ["--block_size", "64"] if launch.tool == "Trainer" else []
    flags = words[next(i for i, word in enumerate(words) if word.startswith("--")) :]
    parser = trl.TrlParser((config, trl.ModelConfig))
    if name == "zero3":  # Building the arguments would need DeepSpeed.
        assert parser.parse_args(flags).deepspeed in launch.files
        return
    arguments, model, left = parser.parse_args_and_config(
        [*flags, "--use_cpu"], return_remaining_strings=True
    )
    assert (left, model.model_name_or_path) == (own, "Qwen/Qwen2.5-0.5B")
    assert arguments.per_device_train_batch_size == (1 if name in ("dpo", "reward") else 2)
