"""RL jobs under verl, TRL, ms-swift and axolotl, by the rules in those tools' sources."""

from operator import attrgetter

import pytest

import zsim
from zsim.jobfiles.launch.settings import launch_settings
from zsim.simulation.prepare import prepare

VERL = """set -x
ACTOR=(
    actor_rollout_ref.actor.ppo_mini_batch_size=16
    actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=${MICRO:-4}
)
python3 -m verl.trainer.main_ppo \\
    algorithm.adv_estimator=grpo \\
    data.train_files=$HOME/data/train.parquet \\
    data.train_batch_size=64 \\
    data.max_response_length=1024 \\
    actor_rollout_ref.model.path=Qwen/Qwen3-0.6B \\
    "${ACTOR[@]}" \\
    actor_rollout_ref.rollout.name=vllm \\
    actor_rollout_ref.rollout.n=4 \\
    actor_rollout_ref.rollout.gpu_memory_utilization=0.6 \\
    actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=8 \\
    trainer.logger='["console","wandb"]' \\
    trainer.n_gpus_per_node=4 MORE "$@"
"""
TRL = (
    "trl grpo --model_name_or_path Qwen/Qwen3-0.6B --num_processes 4 --use_vllm "
    "--per_device_train_batch_size 4 --gradient_accumulation_steps 2 --vllm_max_model_length 2048"
)
SWIFT = (
    "NPROC_PER_NODE=4 swift rlhf --rlhf_type grpo --model Qwen/Qwen3-0.6B --use_vllm true "
    "--vllm_mode colocate --tuner_type full --max_length 1024 --deepspeed zero3 "
    "--per_device_train_batch_size 4 --gradient_accumulation_steps 2"
)
MEGATRON = (
    "NPROC_PER_NODE=4 megatron rlhf --rlhf_type grpo --model Qwen/Qwen3-0.6B --max_length 1024 "
    "--vllm_mode colocate --micro_batch_size 2 --global_batch_size 32 --steps_per_generation 4"
)
AXOLOTL = """base_model: Qwen/Qwen3-0.6B
rl: grpo
sequence_len: 256
micro_batch_size: 4
gradient_accumulation_steps: 2
trl: {use_vllm: true, vllm_mode: colocate, num_generations: 4, reward_funcs: [mine.reward]}
vllm: {gpu_memory_utilization: 0.4}
"""
A = "actor_rollout_ref."
LAYERS = f"+{A}actor.megatron.override_transformer_config."
ON_MEGATRON = f"model_engine=megatron {A}actor.megatron.tensor_model_parallel_size=2"


def verl(more=""):
    return VERL.replace("MORE", more)


@pytest.fixture
def load(saved):
    def read(text):
        is_yaml = text.startswith(("base_model", "actor_rollout_ref"))
        path = saved(text + "\n", "job.yaml" if is_yaml else "job.sh")
        return zsim.load(path, {"cluster.ranks": 4} if text.startswith("base_model") else {})

    return read


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (verl(), {"cluster.ranks": 4, "sharding.framework": "fsdp1", "training.micro_batch": 4}),
        (verl(), {"rl.prompts": 64, "rl.mini_batch": 64, "rl.engine.tensor": 2}),
        (verl("data.train_batch_size=32 trainer.nnodes=2"), {"rl.prompts": 32, "cluster.ranks": 8}),
        (
            verl(f"{A}actor.use_kl_loss=True {A}actor.fsdp_config.optimizer_offload=True"),
            {"rl.offload": ("optimizer", "reference")},
        ),
        (
            verl(
                f"{A}actor.use_dynamic_bsz=True {A}actor.ulysses_sequence_parallel_size=2 "
                f"{A}actor.strategy=fsdp2"
            ),
            {"training.micro_batch_tokens": 32768, "rl.log_prob_tokens": 32768},
        ),
        (
            verl(f"{A}model.lora_rank=8 {A}model.target_modules=[q_proj,v_proj]"),
            {"rl.sync.gather": "adapters"},
        ),
        (
            verl(f"{ON_MEGATRON} {LAYERS}recompute_granularity=selective"),
            {"parallel.sequence": True, "training.recompute": "attention"},
        ),
        (
            verl(f"trainer.v1.trainer_mode=separate_async {A}rollout.nnodes=1"),
            {"cluster.ranks": 4, "rl.engine.ranks": 4, "rl.engine.asynchronous": True},
        ),
        (
            "actor_rollout_ref:\n  model: {path: Qwen/Qwen3-0.6B}\n  actor:\n    strategy: fsdp2\n"
            "    use_dynamic_bsz: true\n    ppo_mini_batch_size: ${data.train_batch_size}\n"
            "algorithm: {adv_estimator: grpo}",
            {"sharding.framework": "fsdp", "rl.mini_batch": 1024},
        ),
        (TRL, {"rl.prompts": 4, "rl.old_log_probs": False, "rl.prompt_lengths.max": 1536}),
        (TRL, {"rl.engine.sleep": False, "rl.engine.memory_fraction": 0.3}),
        (f"{TRL} --steps_per_generation 4", {"rl.prompts": 8, "rl.old_log_probs": True}),
        (f"{TRL} --vllm_mode server", {"cluster.ranks": 4, "rl.engine.server": True}),
        (SWIFT, {"rl.sync.gather": "model", "rl.engine.memory_fraction": 0.9}),
        (
            f"{SWIFT} --sleep_level 1 --offload_model true --move_model_batches 4",
            {"rl.engine.sleep": True, "rl.offload": ("parameters",), "rl.sync.parts": 4},
        ),
        (MEGATRON, {"rl.prompts": 16, "rl.mini_batch": 32}),
        (AXOLOTL, {"rl.prompts": 8, "rl.engine.memory_fraction": 0.4}),
    ],
    ids=lambda value: "" if isinstance(value, str) else next(iter(value)),
)
def test_the_rl_section_follows_the_tool(text, expected, load):
    scenario = load(text)
    assert {key: attrgetter(key)(scenario.settings) for key in expected} == expected
    assert {gap.memory for gap in scenario.settings.gaps} <= {"less", "same"}
    assert prepare(scenario).cluster.ranks == scenario.settings.cluster.ranks


@pytest.mark.parametrize(
    ("text", "key"),
    [
        (verl("algorithm.adv_estimator=gae"), "algorithm.adv_estimator"),
        (verl("reward_model.enable=True"), "reward_model.enable"),
        (verl("distillation.enabled=True"), "distillation.enabled"),
        (verl(f"+{A}model.override_config.hidden_size=8"), f"{A}model.override_config.hidden_size"),
        (verl("--config-name mine"), "config-name"),
        (TRL.replace("--use_vllm", ""), "grpo"),
        (TRL.replace("--vllm_max_model_length 2048", ""), "vllm_max_model_length"),
    ],
    ids=lambda value: value if " " not in value else "",
)
def test_what_is_not_modelled_may_need_more(text, key, load):
    assert [gap.key for gap in load(text).settings.gaps if gap.may_need("more")] == [key]


def test_a_mean_settles_the_responses_lengths(load):
    scenario, key = load(verl()), "data.max_response_length"
    assert [gap.extremes != () for gap in scenario.settings.gaps if gap.key == key] == [True]
    settled = scenario.replace({"rl.response_lengths.mean": 300})
    assert key not in [gap.key for gap in settled.settings.gaps]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (verl("data.train_batch_size=8"), "exceeds the batch of 8"),
        (verl(f"{A}actor.ppo_micro_batch_size_per_gpu=null"), "will not start without"),
        (f"{TRL} --num_generations 5", "whole groups of 5"),
    ],
    ids=["mini-batch", "micro-batch", "groups"],
)
def test_what_the_tool_stops_at_is_refused(text, message, load):
    with pytest.raises(zsim.ScenarioError, match=message):
        load(text)


@pytest.mark.parametrize(
    ("text", "change", "written"),
    [
        (verl(), {"rl.engine.memory_fraction": 0.4}, "rollout.gpu_memory_utilization=0.4 \\"),
        (verl(), {"training.micro_batch": 2}, "ppo_micro_batch_size_per_gpu=2\n"),
        (verl(), {"rl.offload": ["optimizer"]}, f"++{A}actor.fsdp_config.optimizer_offload=true"),
        (
            verl(),
            {
                "training.micro_batch_tokens": 4096,
                "rl.log_prob_batch": None,
                "rl.log_prob_tokens": 8192,
            },
            "per_gpu=8192",
        ),
        (verl(ON_MEGATRON), {"training.recompute": "full"}, "recompute_method=uniform"),
        (TRL, {"rl.engine.sleep": True}, "--vllm_enable_sleep_mode true"),
        (
            f"{TRL} --steps_per_generation 4",
            {"training.micro_batch": 2},
            "generation_batch_size 64",
        ),
        (SWIFT, {"rl.engine.sleep": True, "rl.offload": ["optimizer"]}, "--sleep_level 1"),
        (SWIFT, {"rl.sync.parts": 4}, "--move_model_batches 4"),
        (MEGATRON, {"rl.engine.tensor": 2}, "--vllm_tensor_parallel_size 2"),
        (AXOLOTL, {"rl.engine.memory_fraction": 0.2}, "gpu_memory_utilization: 0.2"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_change_is_written_in_the_tool_s_keys(text, change, written, load):
    launch = launch_settings(load(text).replace(change))
    assert launch.differences == {}
    assert written in "".join(launch.files.values())
