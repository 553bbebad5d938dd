"""RL jobs under verl, TRL, ms-swift and axolotl, by the rules in those tools' sources."""

from operator import attrgetter

import pytest

import zsim
from zsim.jobfiles.launch.settings import launch_settings
from zsim.simulation.prepare import prepare
from zsim.simulation.run import simulate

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
CONFIG = f"+{A}model.override_config."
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
        (AXOLOTL.replace("vllm_mode: colocate, ", ""), {"rl.engine.server": True}),
        *((text, {"rl.engine.max_length": 40960}) for text in (verl(), SWIFT, AXOLOTL)),
        (
            verl(f"{A}model.lora_rank=8"),
            {"checkpoint.mode": "sharded", "checkpoint.exclude_frozen_parameters": False},
        ),
        (verl(f"{A}rollout.max_model_len=2048"), {"rl.engine.max_length": 2048}),
        (
            verl(f"{ON_MEGATRON} {A}actor.use_kl_loss=True {A}ref.megatron.param_offload=True"),
            {"rl.offload": ("reference",)},
        ),
        (
            verl(f"{CONFIG}attn_implementation=eager {A}model.use_remove_padding=False"),
            {"training.attention": "unfused"},
        ),
        (verl(f"{CONFIG}attention_dropout=0. {CONFIG}resid_pdrop=0."), {"rl.prompts": 64}),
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
        (verl(f"{CONFIG}attention_dropout=0.1"), f"{CONFIG[1:]}attention_dropout"),
        (verl(f"{CONFIG}attn_implementation=sdpa"), f"{CONFIG[1:]}attn_implementation"),
        (verl("--config-name mine"), "config-name"),
        (TRL.replace("--use_vllm", ""), "grpo"),
        (TRL.replace("--vllm_max_model_length 2048", ""), "vllm_max_model_length"),
    ],
    ids=lambda value: value if " " not in value else "",
)
def test_what_is_not_modelled_may_need_more(text, key, load):
    assert [gap.key for gap in load(text).settings.gaps if gap.may_need("more")] == [key]


def test_the_model_s_context_bounds_a_prompt(load):
    scenario = load(TRL.replace("--vllm_max_model_length 2048", ""))
    (gap,) = (gap for gap in scenario.settings.gaps if gap.memory == "more")
    assert gap.extremes[0]["rl.prompt_lengths"]["max"] == 40960 - 512
    assert simulate(scenario).verdict.word == "fits"


def test_an_engine_without_a_limit_needs_room_for_the_whole_context(load):
    """Llama 3.1 8B has 15 GiB of weights and 16 GiB of cache for one context, in 24 GiB."""
    job = TRL.replace("Qwen/Qwen3-0.6B", "meta-llama/Llama-3.1-8B")
    prepare(load(job))
    with pytest.raises(zsim.ScenarioError, match="131,072 tokens"):
        prepare(load(job.replace("--vllm_max_model_length 2048", "")))


def test_an_evaluation_s_kept_logits_leave_the_log_probs_fused(load):
    scenario = load(f"{TRL} --steps_per_generation 4")
    evaluating = scenario.replace({"evaluation": {"micro_batch": 1, "keeps_logits": True}})
    plain, kept = (
        simulate(each).verdict_in(["log_probs"]).device.point.bytes
        for each in (scenario, evaluating)
    )
    assert kept == plain


def test_a_crash_in_log_probs_is_found_and_the_engine_is_no_stranger(load, saved, cli):
    size = 8 * 1536 * 151936 * 2 / 2**30
    log = saved(
        f"CUDA out of memory. Tried to allocate {size:.2f} GiB. GPU 0 has a total capacity of "
        "79.11 GiB of which 2.00 GiB is free. Process 7 has 66.00 GiB memory in use. Including "
        "non-PyTorch memory, this process has 11.00 GiB memory in use. Of the allocated memory "
        "9.00 GiB is allocated by PyTorch, and 0.20 GiB is reserved by PyTorch but unallocated.",
        "train.log",
    )
    screen = cli("diagnose", saved(verl(), "job.sh"), "--log", log).out
    assert "logits in bf16, in log_probs" in screen and "own engine" in screen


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
        (
            verl(f"{ON_MEGATRON} {A}actor.use_kl_loss=True"),
            {"rl.offload": ["reference"]},
            "ref.megatron.param_offload=true",
        ),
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
