"""This module knows the jobs of training tools that zsim does not read, to refuse them by name."""

import re
from collections.abc import Collection
from typing import NamedTuple

from zsim.io.errors import ScenarioError
from zsim.jobfiles.keys import Keys
from zsim.jobfiles.shell.unknown import Variables

READ_TOOLS = (
    "Trainer, TRL, LLaMA-Factory, axolotl, Megatron-LM, ms-swift, torchtitan, torchtune, "
    "NeMo Automodel and verl's RL"
)


class _OtherTool(NamedTuple):
    name: str
    program: str
    """This regex matches the words that start it, up to their first flag. Empty matches none."""
    keys: tuple[str, ...] = ()
    """Any one of these gives it away. A blank joins keys that must all be there."""


_FACTORY = "LLaMA-Factory's v1 format"
_TOOLS = (
    _OtherTool("NeMo RL", r"nemo_rl\b", ("policy.model_name", "policy.train_micro_batch_size")),
    _OtherTool("NeMo", r"^nemo llm|megatron_gpt_\w+\.py", ("exp_manager",)),
    _OtherTool("Megatron-DeepSpeed", "", ("num_layers seq_length deepspeed_config",)),
    _OtherTool("Megatron Bridge", r"megatron\.bridge"),
    _OtherTool("OpenRLHF", r"openrlhf[./]cli", ("pretrain micro_train_batch_size",)),
    _OtherTool(
        "verl's SFT trainer", r"verl[./]trainer[./]\w*sft", ("data.micro_batch_size_per_gpu",)
    ),
    _OtherTool("slime", "", ("actor_num_nodes rollout_batch_size",)),
    _OtherTool("open-instruct", r"open_instruct[./]\w+(\.py)?$", ("dataset_mixer_list",)),
    _OtherTool("nanotron", "", ("tokens.micro_batch_size", "model.model_config parallelism.dp")),
    _OtherTool(
        "LLM Foundry or OLMo", r"^composer |^llmfoundry ", ("device_train_microbatch_size",)
    ),
    _OtherTool("GPT-NeoX", r"deepy\.py", ("pipe_parallel_size model_parallel_size",)),
    _OtherTool("LitGPT", r"^litgpt (finetune|pretrain)", ("train.micro_batch_size out_dir",)),
    _OtherTool("Lightning", r"^fabric run", ("model.class_path", "trainer.devices")),
    _OtherTool("XTuner", r"^xtuner train"),
    _OtherTool("Colossal-AI", r"^colossalai run"),
    _OtherTool("Oumi", r"^oumi (train|distributed)", ("model.model_name training.trainer_type",)),
    _OtherTool(
        _FACTORY,
        r"llamafactory[./]v1",
        (
            "dist_config",
            "model model_class",
            "model train_dataset cutoff_len",
            "model peft_config.name",
        ),
    ),
)


def _refusal(tool: str) -> ScenarioError:
    return ScenarioError(
        f"this is a job for {tool}; zsim does not read that, but only {READ_TOOLS}. "
        "`zsim init --model NAME` starts a scenario to fill in"
    )


def other_program(words: list[str]) -> str | None:
    """Return the name of the other tool that a command starts, if it starts one."""
    if words[0] in ("pip", "pip3", "git", "cp", "ls", "rm", "mv", "ln", "cat", "sed", "grep"):
        return None
    # A flag's value may be any path, unless it is the module to run.
    pairs = zip(["", *words], words[:100], strict=False)
    own = [
        w[-200:]
        for b, w in pairs
        if b in ("-m", "--module", "--") or not b.startswith("--") or "=" in b or w.endswith(".py")
    ]
    texts = [" ".join(own[index : index + size]) for index in range(len(own)) for size in (1, 2)]
    return next(
        (t.name for t in _TOOLS if t.program and any(map(re.compile(t.program).search, texts))),
        None,
    )


def refuse_other_program(words: list[str], variables: Variables) -> None:
    """Raise a `ScenarioError` if the command starts another tool."""
    if "".join(variables.get("USE_V1", ())).lower() in ("1", "true", "y"):
        raise _refusal(_FACTORY)
    if name := other_program(words):
        raise _refusal(name)


def other_tool_with(names: Collection[str]) -> str | None:
    """Return the name of the other tool that has these dotted keys, if one has."""
    known = {*names, *(name.partition(".")[0] for name in names)}
    return next((t.name for t in _TOOLS if any({*k.split()} <= known for k in t.keys)), None)


def refuse_other_keys(keys: Keys) -> None:
    """Raise a `ScenarioError` if the keys are another tool's."""
    if name := other_tool_with(keys.statements):
        raise _refusal(name)
