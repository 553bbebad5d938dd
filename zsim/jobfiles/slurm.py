"""This module finds the counts in a script's `#SBATCH` lines, for reading and for editing."""

import re
from collections.abc import Iterator

from zsim.jobfiles.draft import Entry
from zsim.jobfiles.shell.unknown import Variables

_COUNTS = {
    "nodes": (("--nodes", "-N"), ("SLURM_NNODES", "SLURM_JOB_NUM_NODES")),
    "gpus_per_node": (("--gpus-per-node", "--gres"), ("SLURM_GPUS_PER_NODE", "SLURM_GPUS_ON_NODE")),
    "gpus": (("--gpus", "-G"), ("SLURM_GPUS",)),
    "ntasks_per_node": (("--ntasks-per-node", "--tasks-per-node"), ("SLURM_NTASKS_PER_NODE",)),
    "ntasks": (("--ntasks", "-n"), ("SLURM_NTASKS", "SLURM_NPROCS")),
}
"""Each count has its flags, and the variables in which Slurm passes it on."""
_NAMES = {flag: name for name, (flags, _) in _COUNTS.items() for flag in flags}
SHORT_FLAGS = {flag: f"--{name}" for flag, name in _NAMES.items() if len(flag) == 2}
_HEAD = re.compile(r"(?:[ \t]*(?:#.*)?\n)*+")
"""Slurm reads no further than the first command."""
_STATED = re.compile(
    rf"[ \t](?P<flag>{'|'.join(_NAMES)})(?:[= \t]++|(?<=[ \t]-.))[\"']?(?P<gpu>gpu:)?"
    r"(?:(?P<device>[\w.-]{1,60}):)?(?P<value>(?P<count>[0-9]{1,9})(?:-[0-9]+)?)\b"
)


def slurm_counts(text: str) -> Iterator[tuple[str, re.Match[str]]]:
    """Yield the name of each count that is stated, and a match whose `value` is its text."""
    head = _HEAD.match(text)
    for line in re.finditer(r"(?m)^#SBATCH([^#\n]*)", head[0] if head else ""):
        for found in _STATED.finditer(text, *line.span(1)):
            if found["gpu"] or found["flag"] != "--gres":
                yield _NAMES[found["flag"]], found


def slurm_settings(text: str, file: str) -> dict[str, Entry]:
    """Return the counts in `#SBATCH` lines, and the `device` that they name."""
    settings = {}
    for name, found in slurm_counts(text):
        origin = f"read from #SBATCH {found['flag']} in {file}"
        settings[name] = Entry(int(found["count"]), origin)
        if found["device"]:
            settings["device"] = Entry(found["device"], origin)
    if (nodes := settings.get("nodes")) and nodes.value:
        if tasks := settings.get("ntasks_per_node"):
            settings.setdefault("ntasks", nodes.derive(nodes.value * tasks.value))
        if gpus := settings.get("gpus"):
            settings.setdefault("gpus_per_node", gpus.derive(-(-gpus.value // nodes.value)))
    return settings


def slurm_variables(settings: dict[str, Entry]) -> Variables:
    """Return the environment variables that Slurm sets for these counts."""
    # Scripts test the job's number to tell whether they run under Slurm.
    return ({"SLURM_JOB_ID": ["1"]} if settings else {}) | {
        variable: [str(settings[name].value)]
        for name, (_, variables) in _COUNTS.items()
        for variable in variables
        if name in settings
    }
