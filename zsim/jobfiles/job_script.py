"""Finds the launch among a script's commands."""

import re
from pathlib import PurePosixPath

from zsim.io.errors import ScenarioError
from zsim.io.files import read_text
from zsim.io.units import MIB
from zsim.jobfiles.documents import SYNTAXES, Document, JobFiles
from zsim.jobfiles.draft import Draft
from zsim.jobfiles.keys import Keys, Stated, named_document
from zsim.jobfiles.launchers import (
    Launcher,
    slurm_settings,
    slurm_variables,
    split_command,
    variable_keys,
)
from zsim.jobfiles.reading import Reading
from zsim.jobfiles.shell.script import Command, Script, follow
from zsim.jobfiles.shell.unknown import is_unknown, shown

TRAINER_KEYS = ("model_name_or_path", "per_device_train_batch_size", "gradient_accumulation_steps")
MEGATRON_KEYS = ("micro_batch_size", "num_layers", "tensor_model_parallel_size")
_BATCH_FLAGS = ("per_device_train_batch_size", "gradient_accumulation_steps", "global_batch_size")
_CONFIG_FLAGS = ("config", "job.config_file", "config_file", "recipe")
_MOST_SCRIPT_BYTES = MIB


def open_script(script: Document, files: JobFiles, draft: Draft) -> Reading:
    if len(script.text) > _MOST_SCRIPT_BYTES:
        raise ScenarioError("the limit for a script is 1 MiB")

    def sourced(name: str) -> str | None:
        if not (path := files.find(name)) and "activate" not in name and "conda" not in name:
            draft.notes.append(f"Does {shown(name)} set anything that matters? It was not found.")
        return read_text(path, _MOST_SCRIPT_BYTES) if path else None

    slurm = slurm_settings(script)
    script.script = follow(script.text, slurm_variables(slurm), sourced)
    files.replaced = script.script.written | files.replaced
    launches = [
        (c, job) for c in script.script.commands if (job := _launch(c, script, files, draft))
    ]
    configured = [(c, job) for c, job in launches if _has_settings(job)]
    batched = [(c, job) for c, job in configured if job.keys.has(*_BATCH_FLAGS)]
    likely = batched or [(c, j) for c, j in configured if j.launcher.name != "python"] or configured
    if not (likely or launches):
        raise ScenarioError(f"this script starts no training program that zsim knows{_why(script)}")
    script.command, job = (likely or launches)[0]
    job.launcher.slurm = slurm
    if likely[1:]:
        draft.notes.append(
            f"The script has {len(likely)} launches; that on line {script.command.line} is read."
        )
    _remark_on(script.script, draft)
    _add_config(job, script, script.command)
    return job


def _why(script: Document) -> str:
    if placeholder := re.search(r"(?m)^[^#\n]*?(<\w[\w /-]*>)", script.text):
        return f"; to the shell {placeholder[1]} is a redirection, so put its value there"
    fault = script.script and script.script.fault
    return f"; line {fault} or a later one could not be parsed" if fault else ""


def _remark_on(script: Script, draft: Draft) -> None:
    for command in script.commands:
        if command.words[0].startswith("--"):
            draft.warnings.append(
                f"The shell ends the command before line {command.line}, so "
                f"{shown(command.words[0])} and what follows are lost. Look for a comment, "
                "a missing backslash, or a blank after one."
            )
    if script.fault:
        draft.warnings.append(
            f"Line {script.fault} or a later one could not be parsed, so check the values."
        )
    if script.guesses:
        draft.notes.append(
            "Is the script started with arguments or variables? Its conditions are decided as "
            f"without any, from line {script.guesses[0]} on."
        )


def _launch(command: Command, script: Document, files: JobFiles, draft: Draft) -> Reading | None:
    script.command = command
    if not (parts := split_command(command.words, script)) or not parts[2]:
        return None
    name, flags, (program, *arguments) = parts
    named = [program, arguments[0]] if name == program else [shown(program)]
    keys = Keys.of_flags(arguments, script)
    for index, word in enumerate(arguments):
        follows_flag = index > 0 and arguments[index - 1].startswith("--")
        if (
            not follows_flag
            and PurePosixPath(word).suffix in (".yaml", ".yml", ".json")
            and "=" not in word
        ):
            keys.add("config", Stated(word, script, (word,), command.line))
        elif pair := re.fullmatch(r"(\w+)=(.*)", word):  # LLaMA-Factory's overrides.
            keys.add(pair[1], Stated(pair[2], script, (pair[1],), command.line))
    if program.endswith(".sh") and (
        stated := variable_keys(command.variables, script).find("CONFIG_FILE")
    ):
        keys.add("config", stated)  # torchtitan's run_train.sh
    launcher = Launcher(name, flags, command.variables)
    return Reading(files, keys, named, launcher, Keys(script), draft)


def _has_settings(job: Reading) -> bool:
    has_keys = job.keys.has(*TRAINER_KEYS, *MEGATRON_KEYS, *_CONFIG_FLAGS, "model")
    return has_keys and not job.program[0].endswith("preprocess")


def _add_config(job: Reading, script: Document, command: Command) -> None:
    stated = job.keys.find(*_CONFIG_FLAGS)
    if stated and (syntax := SYNTAXES.get(PurePosixPath(str(stated.value)).suffix)):
        job.keys = job.keys.over(Keys.of_document(named_document(stated, job.files, syntax)))
    pairs = zip(command.words, command.words[1:], strict=False)
    if loose := [
        shown(word) for before, word in pairs if is_unknown(word) and not before.startswith("-")
    ]:
        job.draft.notes.append(f"Does {loose[0]} hold more flags? It is taken as empty.")
