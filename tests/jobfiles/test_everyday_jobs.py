"""Jobs as people write them, with the habits that cut across the tools."""

from pathlib import Path

import pytest

import zsim
from zsim.checkpointing.files import missing_state
from zsim.checkpointing.formats import format_of
from zsim.frameworks.registry import framework_of
from zsim.io.errors import ScenarioError
from zsim.model.readers.sources import load_model
from zsim.model.tensors import elements_of
from zsim.simulation.run import layouts_of

TRAIN = "train.py --model_name_or_path Qwen/Qwen2.5-0.5B --block_size 64 --bf16"
MEGATRON = (
    "torchrun --nproc_per_node 2 pretrain_gpt.py --num-layers 2 --hidden-size 64 --bf16 "
    "--num-attention-heads 4 --seq-length 64 --max-position-embeddings 64 --vocab-size 256 "
    "--micro-batch-size 1"
)
LORA = "trl sft --use_peft --num_processes 1 --model_name_or_path"


@pytest.fixture
def load(saved):
    return lambda text, name="job.sh", **overrides: zsim.load(saved(text, name), overrides)


def gaps(scenario):
    return {gap.key: gap for gap in scenario.settings.gaps}


def test_a_script_on_trls_trainer_keeps_its_own_names_for_trls_keys(load):
    settings = load(
        "python train.py --model_name_or_path Qwen/Qwen2.5-0.5B --packing True --bf16 True "
        "--use_peft_lora True --lora_r 8 --target_modules all-linear --use_flash_attn True "
        "--use_4bit_quantization True --use_nested_quant True"
    ).settings
    assert (settings.model["frozen_dtype"], settings.model["double_quantization"]) == ("nf4", True)
    assert settings.model["lora"]["targets"] == ["all-linear"]
    assert settings.training.attention == "flash2"


def test_one_process_that_sees_several_gpus_is_a_gap(load):
    several = gaps(load(f"CUDA_VISIBLE_DEVICES=0,1 python {TRAIN}"))
    assert several["CUDA_VISIBLE_DEVICES"].memory == "either"
    assert not gaps(load(f"CUDA_VISIBLE_DEVICES=1 python {TRAIN}"))


def test_a_key_of_both_transformers_4_and_5_leaves_the_dtype_open(load):
    gap = gaps(load(f"python {TRAIN} --warmup_ratio 0.1"))["warmup_ratio"]
    assert (gap.memory, gap.extremes) == ("more", ({"training.precision": "bf16-autocast"},))


def test_the_usual_flags_of_a_run_are_no_gaps(load):
    assert not gaps(load(f"python {TRAIN} --max_train_steps 9 --with_tracking --flash_attn False"))


@pytest.mark.parametrize(
    "command",
    [
        f"{MEGATRON} --save-interval $(cat n) --eval-interval 5 --eval-iters $(cat n)",
        f"python {TRAIN} --save_steps $1 --num_train_epochs $2",
    ],
)
def test_an_unknown_count_that_decides_no_peak_is_passed_over(load, command):
    scenario = load(command)
    assert (scenario.settings.checkpoint.interval, gaps(scenario)) == (None, {})


def test_megatron_deepspeed_is_refused_by_name(load):
    with pytest.raises(ScenarioError, match="a job for Megatron-DeepSpeed"):
        load(f"{MEGATRON} --deepspeed --deepspeed_config ds.json")


@pytest.mark.parametrize(
    ("named", "given", "dtype"),
    [
        ("x/y", "unsloth/Qwen3-4B-Instruct-2507", "fp32"),
        ("x/y", "unsloth/Qwen3-4B-bnb-4bit", "nf4"),
        ("someone/mine-bnb-4bit", "qwen3-4b", "nf4"),
    ],
)
def test_a_given_model_follows_the_rules_for_names(load, named, given, dtype):
    model = load(f"{LORA} {named}", model=given).settings.model
    assert (model["source"], model["frozen_dtype"]) == ("qwen3-4b", dtype)


def test_a_scenario_takes_a_hub_name_with_a_date():
    def parameters(name):
        return elements_of(load_model(name, Path()).tensors)

    assert parameters("Qwen/Qwen3-4B-Instruct-2507") == 4_022_468_096
    with pytest.raises(ScenarioError, match="no file or folder"):
        parameters("models/Qwen3-4B-Instruct-2507")


@pytest.mark.parametrize("name", ["zero1", "zero3_bf16"])
def test_a_missing_ds_config_of_axolotl_is_a_gap_whose_bounds_run(saved, name):
    text = f"base_model: gpt2\nsequence_len: 8\ndeepspeed: deepspeed_configs/{name}.json"
    result = zsim.simulate(zsim.load(saved(text, "job.yml"), {"cluster.ranks": 2}))
    assert ("deepspeed", "either") in [(gap["key"], gap["memory"]) for gap in result.gaps]
    assert result.verdict == "fits"


@pytest.mark.parametrize("flags", ["--save_only_model", "--save_strategy no"])
def test_fsdp_gathers_only_the_weights_of_a_job_that_saves_no_state(load, flags):
    command = "torchrun --nproc_per_node 2 " + TRAIN.replace("Qwen2.5-0.5B", "Qwen2.5-7B")
    scenario = load(f"{command} --fsdp 'full_shard auto_wrap' {flags}")
    assert not gaps(scenario)
    layouts = layouts_of(scenario)
    files = format_of(layouts[0], framework_of(scenario.settings).checkpoints).of(layouts).files
    assert files.total.tolist() == [4 * 7_615_616_512, 0]
    assert len(missing_state(*layouts)) == 339


@pytest.mark.parametrize(("flag", "resume"), [("false", "host"), ("true", "none")])
def test_swift_can_resume_the_weights_alone(load, flag, resume):
    command = "NPROC_PER_NODE=1 swift sft --model gpt2 --resume_from_checkpoint out"
    assert load(f"{command} --resume_only_model {flag}").settings.checkpoint.resume == resume


def test_axolotls_early_stopping_reloads_the_best_model(saved):
    text = (
        "base_model: gpt2\ndeepspeed: deepspeed_configs/zero3.json\nval_set_size: 0.1\n"
        "eval_steps: 5\nsave_steps: 5\nearly_stopping_patience: 3"
    )
    scenario = zsim.load(saved(text, "job.yml"), {"cluster.ranks": 2})
    assert scenario.settings.checkpoint.resume == "in-place"
