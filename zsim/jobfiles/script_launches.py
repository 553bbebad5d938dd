"""This module finds a script's launches, under each outcome of the conditions that touch them."""

import re
from itertools import pairwise
from pathlib import PurePosixPath
from typing import NamedTuple

from zsim.io.errors import ScenarioError
from zsim.io.files import read_text
from zsim.io.units import MIB
from zsim.jobfiles.documents import Document, JobFiles
from zsim.jobfiles.draft import Draft
from zsim.jobfiles.keys import OVERRIDE, Keys, Statement, named_document
from zsim.jobfiles.launchers import LAUNCH_VARIABLES, Launcher, split_command, variable_keys
from zsim.jobfiles.other_tools import other_program, refuse_other_keys, refuse_other_program
from zsim.jobfiles.parsed_job import ParsedJob
from zsim.jobfiles.shell.script import Command, Script, Shell
from zsim.jobfiles.shell.unknown import first_condition, is_unknown, readable
from zsim.jobfiles.slurm import slurm_settings, slurm_variables
from zsim.jobfiles.syntaxes import SYNTAXES

_BATCH_FLAGS = {
    *("per_device_train_batch_size", "gradient_accumulation_steps"),
    *("global_batch_size", "micro_batch_size", "actor_rollout_ref.model.path"),
}
_MODEL_FLAGS = {"model_name_or_path", "model", "num_layers", "tensor_model_parallel_size"}
_CONFIG_FLAGS = ("config", "job.config_file", "config_file", "recipe")
_CONFIG_SUFFIXES = (".yaml", ".yml", ".json")
_DOES_NOT_TRAIN = re.compile("preprocess|eval|infer|merge|export|convert|generat|serve")
_HOLDS_FLAGS = re.compile("(?i)args|opts|options|flags|params|extra")
_NO_BREAK = "\N{NO-BREAK SPACE}"
_JOINED_FLAG = re.compile(rf"^--[\w.-]++{_NO_BREAK}|{_NO_BREAK}--\w")
_TYPESET_FLAG = re.compile(r"-?[\u2010-\u2015\u2212]+-?[a-z]")
_COMMENT = re.compile(r"(?<!\S)#.*")
_ASSIGNS = re.compile(r'\b(\w++)\+?=(?!"?\$\{?\1\b)')
_MOST_SCRIPT_BYTES = MIB
_MOST_WORDS = 2000
_MOST_RUNS = 64


class Launch(NamedTuple):
    """This is a command that starts training, in one run of a script."""

    command: Command
    script: Script


class Runs(NamedTuple):
    """These are the runs of a script that start training, the likeliest first."""

    scripts: list[Script]
    is_complete: bool
    """If false, too many conditions touch the launches to try them all."""


def script_runs(text: str, files: JobFiles) -> Runs:
    """Interpret a script once for each way in which the conditions on its launches may go."""
    if len(text) > _MOST_SCRIPT_BYTES:
        raise ScenarioError("the limit for a script is 1 MiB")

    def sourced(name: str) -> str | None:
        path = files.find(name)
        return (
            read_text(path, _MOST_SCRIPT_BYTES) if path and path != files.main.absolute() else None
        )

    variables = slurm_variables(slurm_settings(text, files.main.name))
    shell = Shell(text, variables | {k: [v] for k, v in files.env.items()}, sourced, _is_launch)
    waiting: list[dict[str, bool]] = [{}]
    scripts: list[Script] = []
    why, runs = "", 0
    while waiting and not (scripts and (runs >= _MOST_RUNS or shell.budget.is_half_spent)):
        script, runs = shell.interpret(waiting.pop()), runs + 1
        script.launches, why = _training(script.launches), why or _why_it_stops(script)
        if condition := _open_condition(script):
            likelier = script.conditions[condition][1]
            waiting += [script.decisions | {condition: each} for each in (not likelier, likelier)]
        elif script.launches:
            scripts.append(script)
    if not scripts:
        if _NO_BREAK in text:
            why += "; it has no-break spaces, which do not end a word, so retype them"
        raise ScenarioError(f"this script starts no training program that zsim knows{why}")
    return Runs(scripts, not waiting)


def _why_it_stops(script: Script) -> str:
    if script.unread_line:
        return f"; from line {script.unread_line} on it could not be parsed"
    if script.exit_line:
        return f"; it exits on line {script.exit_line}, so it may need variables from --env"
    return ""


def _open_condition(script: Script) -> str:
    texts = [*script.hiding, *script.written.values()]
    for command in script.launches:
        stated = (command.variables.get(name, ()) for name in LAUNCH_VARIABLES)
        texts += [*command.conditions, *command.words, *(v for each in stated for v in each)]
    found = map(first_condition, texts)
    return next((c for c in found if c in script.conditions and c not in script.decisions), "")


def _flag_names(words: list[str]) -> set[str]:
    return {
        word.lstrip("-").partition("=")[0].replace("-", "_")
        for word in words
        if "-" in word[:1] or "=" in word
    }


def _rank(words: list[str]) -> int:
    """Return 3 for what surely trains, 2 for what may, 1 for another launch, and else 0."""
    if other_program(words):
        return 3
    if not (parts := split_command(words)) or not parts.program:
        return 0
    (program, *arguments), names = parts.program, _flag_names(parts.program)
    if names & _BATCH_FLAGS or program.endswith("run_train.sh"):
        return 3
    is_launched = parts.launcher not in ("python", "script")
    is_launched |= any(name.startswith("actor_rollout_ref.") for name in names)
    has_config = any(word.endswith(_CONFIG_SUFFIXES) for word in arguments[:1])
    has_settings = (
        has_config
        or "trainer.n_gpus_per_node" in names
        or names & {*_MODEL_FLAGS, *_CONFIG_FLAGS}
        or any(map(first_condition, arguments))
    )
    if has_settings and not _DOES_NOT_TRAIN.search(PurePosixPath(program).name):
        return 3 if is_launched else 2
    return int(is_launched)


def _is_launch(words: list[str]) -> bool:
    return _rank(words) > 0


def _training(commands: list[Command]) -> list[Command]:
    ranks = [_rank(command.words) for command in commands]
    best = max(ranks, default=0)
    return [
        command
        for command, rank in zip(commands, ranks, strict=True)
        if rank == best or any(map(first_condition, command.words))
    ]


def open_launch(launch: Launch, script: Document, files: JobFiles, draft: Draft) -> ParsedJob:
    """Return the job that a launch starts, with its config file opened."""
    command = script.command = launch.command
    script.script, files.replaced = launch.script, launch.script.written | files.replaced
    refuse_other_program(command.words, command.variables)
    if len(command.words) > _MOST_WORDS:
        raise ScenarioError(f"the limit for a launch is {_MOST_WORDS:,} words", line=command.line)
    if " " in command.words or "\t" in command.words:
        raise ScenarioError(
            "a blank behind a backslash ends this launch early, with a blank argument at which "
            "the program stops; remove the blank",
            line=command.line,
        )
    if typeset := next(filter(_TYPESET_FLAG.match, command.words), None):
        message = f"{readable(typeset)} starts with a typographic dash; write two hyphens"
        raise ScenarioError(message, line=command.line)
    joined = (word for word in command.words if _JOINED_FLAG.search(word))
    if word := next(joined, None):
        message = f"a no-break space joins {readable(word)} into one word; retype it"
        raise ScenarioError(message, line=command.line)
    if not (parts := split_command(command.words)) or not parts.program:
        raise ScenarioError("zsim cannot tell which program this starts", line=command.line)
    program, *arguments = parts.program
    named = [program, arguments[0]] if parts.launcher == program else [readable(program)]
    slurm = slurm_settings(script.text, script.name)
    launcher = Launcher(
        parts.launcher, Keys.from_flags(parts.flags, script), command.variables, slurm
    )
    keys = _program_keys(parts.program, command, script)
    job = ParsedJob(files, keys, named, launcher, Keys(script), draft)
    refuse_other_keys(keys)
    stated = keys.find(*_CONFIG_FLAGS)
    if stated and (syntax := SYNTAXES.get(PurePosixPath(str(stated.value)).suffix)):
        job.keys = keys.over(Keys.from_document(named_document(stated, files, syntax)))
    for words in (parts.flags, arguments):
        _doubt_loose_words(job, words)
    _report_problems(job, launch.script)
    return job


def _program_keys(words: list[str], command: Command, script: Document) -> Keys:
    keys = Keys.from_flags(words[1:], script)
    for before, word in pairwise(words):
        if word.endswith(_CONFIG_SUFFIXES) and "=" not in word and not before.startswith("--"):
            keys.add("config", Statement(word, script, (word,), command.line))
    for pair in filter(None, map(OVERRIDE.fullmatch, reversed(words[1:]))):  # The last counts.
        value = None if pair[2] == "null" else pair[2]
        keys.add(pair[1], Statement(value, script, (pair[1],), command.line))
    stated = variable_keys(command.variables, script).find("CONFIG_FILE")
    if stated and words[0].endswith(".sh"):
        keys.add("config", stated)  # torchtitan's run_train.sh
    return keys


def _doubt_loose_words(job: ParsedJob, words: list[str]) -> None:
    """Make a gap of each unknown word that is no flag's value, and so may hold more flags."""
    flag, assigned = "", {*_ASSIGNS.findall(_COMMENT.sub("", job.files.documents[0].text))}
    for before, word in zip(["", *words], words, strict=False):
        flag = word if word.startswith("-") else flag
        is_value = (before == flag != "" and "=" not in flag) or "data" in flag
        if is_unknown(word) and (not is_value or _HOLDS_FLAGS.search(readable(word))):
            if (name := readable(word))[1:] in assigned:
                continue  # The branch that would fill it was not taken.
            settle = f"Give --env {name[1:]}=..., which may be empty."
            job.gap(
                name,
                "the script does not say what this holds, and it may hold more flags",
                "either",
                settle=settle if name[1:].isidentifier() else "",
            )


def _report_problems(job: ParsedJob, script: Script) -> None:
    if line := script.unread_line:
        job.gap(
            f"line {line}",
            "zsim cannot follow the script from here on",
            "either",
            settle="Correct the line, or leave it out of a copy of the script.",
        )
    program = job.program[0]
    if program.endswith(".sh") and not program.endswith("run_train.sh"):
        job.gap(
            program,
            "this wrapper was not found, and it may add flags of its own",
            "either",
            settle="Copy it beside the script.",
        )
    for line, flag in script.lost_flags.items():
        job.warn(
            f"The shell ends the command before line {line}, so {flag} and what follows are lost, "
            "to the job and to zsim. Look for a comment or a missing backslash."
        )
