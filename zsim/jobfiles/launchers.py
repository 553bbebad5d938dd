"""This module finds the launcher in a command, and the nodes and ranks that it asks for."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from zsim.gaps import Gap
from zsim.io.errors import counted
from zsim.jobfiles.documents import Document
from zsim.jobfiles.draft import Draft, Entry
from zsim.jobfiles.keys import Keys, Statement
from zsim.jobfiles.shell.unknown import Variables, first_unknown, is_unknown, readable
from zsim.jobfiles.slurm import SHORT_FLAGS
from zsim.scenario.cluster import ALLOCATOR

_LAUNCHERS = {
    "torchrun": "torchrun",
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torchrun",
    "accelerate": "accelerate",
    "accelerate.commands.launch": "accelerate",
    "deepspeed": "deepspeed",
}
_TOOLS = ("trl", "llamafactory-cli", "lmf", "axolotl", "megatron", "swift")
"""These commands start their own launcher."""
_TRAINING_COMMANDS = ("train", "sft", "pt", "rlhf", "dpo", "kto", "orpo", "grpo", "rloo", "reward")
_AUTOMODEL_COMMAND = re.compile(r"finetune|pretrain|kd|benchmark|--nproc.*|.*\.ya?ml")
_BARE_FLAGS = {
    *("standalone", "no_python", "use_env", "run_path", "no_local_rank", "no_ssh_check", "no_ssh"),
    *("multi_gpu", "use_deepspeed", "use_fsdp", "use_parallelism_config", "same_network", "debug"),
    *("cpu", "quiet", "q", "m", "module", "force_multi", "save_pid", "bind_cores_to_rank"),
    *("enable_cpu_affinity", "dynamo_use_fullgraph", "dynamo_use_dynamic"),
}
_ONE_PROCESS_A_TASK = {"srun", "mpirun", "mpiexec", "horovodrun"}
_TASK_FLAGS = SHORT_FLAGS | {"-np": "--ntasks"}
_ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
LAUNCH_VARIABLES = (
    *("CUDA_VISIBLE_DEVICES", "NPROC_PER_NODE", "NNODES", "NGPU", "CONFIG_FILE"),
    *_ALLOCATOR_VARIABLES,
)
"""These exported variables change the job."""
_UNKNOWN = Entry(None, "assumed")
_ONE_NODE = Entry(1, "assumed")
_ALL_DEVICES = ("auto", "gpu", "all", "-1")


@dataclass
class Launcher:
    """A launcher starts the training program, with flags, variables and Slurm's settings."""

    name: str
    """This is `torchrun`, `accelerate`, `deepspeed`, `srun`, `python`, or a tool's name. It is
    `script` for a starter that is not known, and empty for a config file alone."""
    keys: Keys
    variables: Variables = field(default_factory=dict)
    slurm: dict[str, Entry] = field(default_factory=dict)


class SplitCommand(NamedTuple):
    """A command consists of a launcher, its flags, and the program's name and arguments."""

    launcher: str
    flags: list[str]
    program: list[str]


def split_command(words: list[str]) -> SplitCommand | None:
    """Return a command's parts, or None if it starts no program. Wrappers are passed over."""
    names = [readable(word).rpartition("/")[2] for word in words]
    plain = None
    for index, name in enumerate(names):
        before, following = "".join(words[index - 1 : index]), "".join(words[index + 1 : index + 2])
        if plain and before.startswith("-") and before not in ("--", "-m"):
            continue  # It is the value of a flag of that program.
        if name in _LAUNCHERS and (name != "accelerate" or following == "launch"):
            flags, rest = _leading_flags(words[index + (2 if name == "accelerate" else 1) :])
            if rest and (
                re.search(r"[./$]", readable(rest[0])) or (rest[1:2] and rest[1][:1] == "-")
            ):
                return SplitCommand(_LAUNCHERS[name], flags, rest)
        if name == "tune" and following == "run":  # It passes its own flags on to torchrun.
            return SplitCommand("torchrun", *_leading_flags(words[index + 2 :]))
        is_automodel = name == "automodel" and _AUTOMODEL_COMMAND.fullmatch(following)
        if is_automodel or (name in _TOOLS and following in _TRAINING_COMMANDS):
            return SplitCommand(name, [], [name, *words[index + 1 :]])
        if not plain and (name.endswith((".py", ".sh")) or (before == "-m" and "." in name)):
            plain = _plain_start(words[:index], names[:index], words[index:])
    return plain


def _plain_start(wrapper: list[str], names: list[str], program: list[str]) -> SplitCommand:
    if {*names} & _ONE_PROCESS_A_TASK:
        flags = _with_one_value([_TASK_FLAGS.get(word, word) for word in wrapper])
        return SplitCommand("srun", flags, program)
    is_hidden = any(
        is_unknown(word) and "python" not in readable(word).lower() for word in wrapper[:1]
    )
    return SplitCommand(
        "script" if is_hidden or program[0].endswith(".sh") else "python", [], program
    )


def _leading_flags(words: list[str]) -> tuple[list[str], list[str]]:
    index = 0
    while index < len(words):
        word, following = words[index], "".join(words[index + 1 : index + 2])
        if word.startswith("-"):
            is_bare = "=" in word or word.lstrip("-").replace("-", "_") in _BARE_FLAGS
            index += 1 if is_bare or following.startswith("-") or following.endswith(".py") else 2
        elif is_unknown(word) and _program_follows(words[index + 1 : index + 100]):
            index += 1  # More flags, in a variable that the script does not set.
        else:
            break
    return [word for word in words[:index] if word != "-m"], words[index:]


def _program_follows(words: list[str]) -> bool:
    pairs = zip(["", *words], words, strict=False)
    return any(word == "-m" or (word.endswith(".py") and "config" not in b) for b, word in pairs)


def _with_one_value(words: list[str]) -> list[str]:
    pairs = zip(["", *words], words, strict=False)
    return [w for b, w in pairs if w.startswith("--") or (b.startswith("--") and "=" not in b)]


def variable_keys(variables: Variables, script: Document) -> Keys:
    """Return shell variables as keys, so that they can be read and edited like flags."""
    keys = Keys(script)
    for name, items in variables.items():
        keys.add(name, Statement(" ".join(items), script, (name,)))
    return keys


class LaunchSize(NamedTuple):
    """A launch asks for these counts, any of which may be unknown."""

    ranks: Entry = _UNKNOWN
    nodes: Entry = _UNKNOWN
    per_node: Entry = _UNKNOWN


def launch_size(launcher: Launcher, accelerate: Keys) -> LaunchSize:
    """Return the counts that the launcher's flags, its variables or Slurm state."""
    keys, slurm = launcher.keys, launcher.slurm
    variables = variable_keys(launcher.variables, keys.document)
    devices = _list_length(variables, "CUDA_VISIBLE_DEVICES") or slurm.get(
        "gpus_per_node", _UNKNOWN
    )
    if launcher.name == "torchrun":
        per_node = _count(keys, "nproc_per_node", _ONE_NODE, devices)
        return LaunchSize(nodes=_count(keys, "nnodes", _ONE_NODE), per_node=per_node)
    if accelerate.has("num_processes"):
        return LaunchSize(
            _count(accelerate, "num_processes"), _count(accelerate, "num_machines", _ONE_NODE)
        )
    if launcher.name == "deepspeed":
        return _deepspeed_size(keys, devices)
    if launcher.name == "srun":
        nodes = _count(keys, "nodes", slurm.get("nodes", _ONE_NODE))
        if keys.has("ntasks_per_node"):
            return LaunchSize(nodes=nodes, per_node=_count(keys, "ntasks_per_node"))
        return LaunchSize(_count(keys, "ntasks", slurm.get("ntasks", _UNKNOWN)), nodes)
    if launcher.name == "python" and not variables.has("NGPU"):
        return LaunchSize(Entry(1, "derived from a start without a launcher"), _ONE_NODE)
    per_node = _count(variables, "NPROC_PER_NODE", _count(variables, "NGPU", devices))
    return LaunchSize(nodes=_count(variables, "NNODES", _ONE_NODE), per_node=per_node)


def passed_on_size(keys: Keys) -> LaunchSize | None:
    """Return the counts that a tool's own command passes on to torchrun, if it states them."""
    if not (each := keys.count("nproc_per_node")).value:
        return None
    nodes = keys.count("nnodes", default=1)
    return LaunchSize(each.derive(each.value * nodes.value), nodes)


def _deepspeed_size(keys: Keys, devices: Entry) -> LaunchSize:
    if (stated := keys.find("include")) and not first_unknown(str(stated.value)):
        slots = [host.partition(":")[2] for host in str(stated.value).split("@")]
        origin = f"derived from {stated.place}"
        ranks = sum(len(each.split(",")) for each in slots) if all(slots) else None
        return LaunchSize(Entry(ranks, origin), Entry(len(slots), origin))
    nodes = _count(keys, "num_nodes", _UNKNOWN if keys.has("hostfile", "include") else _ONE_NODE)
    return LaunchSize(nodes=nodes, per_node=_count(keys, "num_gpus", devices, devices))


def _count(
    keys: Keys, name: str, default: Entry = _UNKNOWN, all_devices: Entry = _UNKNOWN
) -> Entry:
    if not (stated := keys.find(name)):
        return default
    if unknown := first_unknown(text := str(stated.value)):
        return Entry(None, f"{stated.place} depends on {unknown}")
    if text.lower() in _ALL_DEVICES:
        return all_devices
    if re.fullmatch("[0-9]{1,9}", most := text.partition(":")[2]):  # An elastic range of nodes.
        return Entry(int(most), f"read from {stated.place}")
    return keys.count(name)


def _list_length(keys: Keys, name: str) -> Entry | None:
    if (stated := keys.find(name)) and not first_unknown(stated.value):
        return Entry(len(stated.value.split(",")), f"derived from {stated.place}")
    return None


def put_allocator(draft: Draft, launcher: Launcher) -> None:
    """Put the allocator if the job's environment sets it up, which wins over what a tool does."""
    stated = variable_keys(launcher.variables, launcher.keys.document).find(*_ALLOCATOR_VARIABLES)
    if stated:
        expands = "expandable_segments:True" in stated.value.replace(" ", "")
        draft.put(ALLOCATOR, "expandable" if expands else "default", f"read from {stated.place}")


def put_launch_size(draft: Draft, size: LaunchSize) -> str:
    """Put the cluster's counts that the draft lacks, and return why one is unknown, if any is."""
    ranks, nodes, per_node = size
    if nodes.value and per_node.value:
        product = per_node.derive(nodes.value * per_node.value)
        ranks = product._replace(origin=f"{product.origin}, on {counted(nodes.value, 'node')}")
    elif nodes.value and ranks.value:
        per_node = (nodes if nodes.is_stated else ranks).derive(-(-ranks.value // nodes.value))
    draft.put("cluster.ranks", *ranks)
    given = draft.get("cluster.ranks")
    if per_node.value and given and ranks.value not in (None, given):
        # A job on one node may use only part of it, so it does not tell a node's size.
        is_kept = nodes.value > 1 and given % min(given, per_node.value) == 0
        each = (
            f"{min(given, per_node.value)} GPUs, as there" if is_kept else "the device's usual GPUs"
        )
        reason = (
            f"the job has {counted(ranks.value, 'rank')} on {counted(nodes.value, 'node')}, and "
            f"with {given} ranks a node is taken to have {each}"
        )
        key = "cluster.ranks_per_node"
        draft.gaps.append(Gap(key=key, reason=reason, memory="same", settled_by=(key,)))
        per_node = per_node if is_kept else _UNKNOWN
    elif nodes.is_stated and nodes.value and given and not per_node.value:
        per_node = nodes.derive(-(-given // nodes.value))
    if per_node.value:
        draft.put("cluster.ranks_per_node", min(per_node.value, given or 1), per_node.origin)
    return next((entry.origin for entry in size if entry.value is None and entry.is_stated), "")
