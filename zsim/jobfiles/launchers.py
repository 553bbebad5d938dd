"""What stands before the training program in a command, and how many ranks it starts."""

import re
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from zsim.jobfiles.documents import Document
from zsim.jobfiles.draft import Entry
from zsim.jobfiles.keys import Keys, Stated
from zsim.jobfiles.shell.arithmetic import Variables
from zsim.jobfiles.shell.unknown import shown

_LAUNCHERS = {
    "torchrun": "torchrun",
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torchrun",
    "accelerate": "accelerate",
    "accelerate.commands.launch": "accelerate",
    "deepspeed": "deepspeed",
}
_TOOLS = ("trl", "llamafactory-cli", "lmf", "axolotl", "megatron", "swift")
"""Commands that start their own launcher."""
_TRAINING_COMMANDS = ("train", "sft", "pt", "rlhf", "dpo", "kto", "orpo", "grpo", "rloo", "reward")
_BARE_FLAGS = {
    *("standalone", "no_python", "use_env", "run_path", "no_local_rank", "no_ssh_check", "no_ssh"),
    *("multi_gpu", "use_deepspeed", "use_fsdp", "use_parallelism_config", "same_network", "debug"),
    *("cpu", "quiet", "q", "m", "module", "force_multi", "save_pid", "bind_cores_to_rank"),
    *("enable_cpu_affinity", "dynamo_use_fullgraph", "dynamo_use_dynamic"),
}
_SLURM_VARIABLES = {
    "nodes": ("SLURM_NNODES", "SLURM_JOB_NUM_NODES"),
    "gpus_per_node": ("SLURM_GPUS_PER_NODE", "SLURM_GPUS_ON_NODE"),
    "ntasks_per_node": ("SLURM_NTASKS_PER_NODE",),
    "ntasks": ("SLURM_NTASKS", "SLURM_NPROCS"),
}
_SHORT_FLAGS = {"-N": "--nodes", "-n": "--ntasks", "-np": "--ntasks"}


@dataclass
class Launcher:
    name: str
    """`torchrun`, `accelerate`, `deepspeed`, `srun`, `python`, a tool's own command, or empty."""
    keys: Keys
    """Its flags."""
    variables: Variables = field(default_factory=dict)
    slurm: dict[str, Entry] = field(default_factory=dict)


def split_command(words: list[str], script: Document) -> tuple[str, Keys, list[str]] | None:
    """The launcher's name and flags, and the program with its arguments."""
    names = [PurePosixPath(shown(word)).name for word in words]
    for index, name in enumerate(names):
        following = "".join(words[index + 1 : index + 2])
        if name in _LAUNCHERS and (name != "accelerate" or following == "launch"):
            flags, rest = _leading_flags(words[index + (2 if name == "accelerate" else 1) :])
            return _LAUNCHERS[name], Keys.of_flags(flags, script), rest
        if name in _TOOLS and following in _TRAINING_COMMANDS:
            return name, Keys(script), [name, *words[index + 1 :]]
        if name.endswith((".py", ".sh")) or (names[index - 1] == "-m" and "." in name):
            if {*names[:index]} & {"srun", "mpirun"}:
                flags = [_SHORT_FLAGS.get(word, word) for word in words[:index]]
                return "srun", Keys.of_flags(_with_one_value(flags), script), words[index:]
            return "python", Keys(script), words[index:]
    return None


def _leading_flags(words: list[str]) -> tuple[list[str], list[str]]:
    index = 0
    while index < len(words):
        word, following = words[index], "".join(words[index + 1 : index + 2])
        if word.startswith("-"):
            is_bare = "=" in word or word.lstrip("-").replace("-", "_") in _BARE_FLAGS
            index += 1 if is_bare or following.startswith("-") or following.endswith(".py") else 2
        elif (
            following.startswith("-") and shown(word).startswith("$") and _has_program(words, index)
        ):
            index += 1  # More flags, in a variable that the script does not set.
        else:
            break
    return [word for word in words[:index] if word != "-m"], words[index:]


def _has_program(words: list[str], after: int) -> bool:
    return not words[after].endswith(".py") and any(w.endswith(".py") for w in words[after + 1 :])


def _with_one_value(words: list[str]) -> list[str]:
    pairs = zip(["", *words], words, strict=False)
    return [w for b, w in pairs if w.startswith("--") or (b.startswith("--") and "=" not in b)]


def slurm_settings(script: Document) -> dict[str, Entry]:
    """The counts in `#SBATCH` lines, and the `device` that they name."""
    lines = re.findall(r"(?m)^#SBATCH[ \t]+([^#\n]*)", script.text)
    text = re.sub(r"(?<!\S)-([Nn])(?=\d)", r"-\1 ", " ".join(lines))
    words = [_SHORT_FLAGS.get(word, word.replace('"', "")) for word in text.split()]
    keys, found = Keys.of_flags(_with_one_value(words), script), {}
    for name in ("nodes", "ntasks", "ntasks_per_node", "gpus_per_node", "gres"):
        pattern = r"(?:gpu:)?(?:([\w.-]+):)?(\d+)(?:-\d+)?"
        if (stated := keys.find(name)) and (match := re.fullmatch(pattern, str(stated.value))):
            origin = f"read from #SBATCH {stated.place}"
            found["gpus_per_node" if name == "gres" else name] = Entry(int(match[2]), origin)
            if match[1]:
                found["device"] = Entry(match[1], origin)
    if {"nodes", "ntasks_per_node"} <= found.keys():
        tasks = found["nodes"].gives(found["nodes"].value * found["ntasks_per_node"].value)
        found.setdefault("ntasks", tasks)
    return found


def slurm_variables(slurm: dict[str, Entry]) -> Variables:
    return {
        variable: [str(slurm[name].value)]
        for name, variables in _SLURM_VARIABLES.items()
        for variable in variables
        if name in slurm
    }


def variable_keys(variables: Variables, script: Document) -> Keys:
    keys = Keys(script)
    for name, items in variables.items():
        keys.add(name, Stated(" ".join(items), script, (name,)))
    return keys
