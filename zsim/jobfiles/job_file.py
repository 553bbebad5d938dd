"""This module opens a config file or launch script, gathers its keys, and detects its tool."""

import re
from pathlib import Path, PurePosixPath

from zsim.io.errors import ScenarioError
from zsim.io.files import naming, read_text
from zsim.io.units import MIB
from zsim.jobfiles.documents import SYNTAXES, Document, JobFiles, Syntax
from zsim.jobfiles.draft import Draft
from zsim.jobfiles.keys import Keys, Statement, named_document
from zsim.jobfiles.launchers import (
    Launcher,
    slurm_settings,
    slurm_variables,
    split_command,
    variable_keys,
)
from zsim.jobfiles.parsed_job import ParsedJob
from zsim.jobfiles.shell.script import Command, Script, interpret
from zsim.jobfiles.shell.unknown import is_unknown, readable
from zsim.jobfiles.tools import (
    axolotl,
    llamafactory,
    megatron,
    swift,
    swift_megatron,
    torchtitan,
    trainer,
    trl,
)
from zsim.jobfiles.tools.accelerate import TRL_CONFIGS, accelerate_keys
from zsim.jobfiles.tools.tool import Tool
from zsim.scenario.document import parse_document
from zsim.scenario.settings import Settings

TOOLS = (
    trainer.TOOL,
    trl.TOOL,
    trl.OLDER,
    torchtitan.TOOL,
    megatron.TOOL,
    llamafactory.TOOL,
    axolotl.TOOL,
    swift.TOOL,
    swift_megatron.TOOL,
)
"""A plan goes to the first that can launch it, and a job to the last that detects it."""
_JOB_FILE_KEYS = re.compile(
    "model_name_or_path|base_model|per_device_train_batch_size|zero_optimization|distributed_type"
    "|tuner_type|train_type|rlhf_type|micro_batch_size"
)
_TRAINER_KEYS = ("model_name_or_path", "per_device_train_batch_size", "gradient_accumulation_steps")
_MEGATRON_KEYS = ("micro_batch_size", "num_layers", "tensor_model_parallel_size")
_BATCH_FLAGS = ("per_device_train_batch_size", "gradient_accumulation_steps", "global_batch_size")
_CONFIG_FLAGS = ("config", "job.config_file", "config_file", "recipe")
_MOST_SCRIPT_BYTES = MIB


def _syntax_of(path: Path, text: str) -> Syntax:
    suffix = Path(path.name.lower().removesuffix(".gz").removesuffix(".txt")).suffix
    return SYNTAXES.get(suffix) or ("script" if text.startswith("#!") else "yaml")


def is_job_file(path: Path) -> bool:
    """Return whether the file is a training tool's own, and not a scenario."""
    text = read_text(path)
    if _syntax_of(path, text) in ("script", "toml") or path.suffix == ".py":
        return True
    if not _JOB_FILE_KEYS.search(text):
        return False  # Spares a scenario a second parse.
    data, _ = parse_document(text, str(path))
    own = Settings.model_fields.keys() - {"optimizer", "model"}
    return isinstance(data, dict) and not data.keys() & own


def open_job(
    files: JobFiles,
    draft: Draft,
    accelerate: Path | None = None,
    deepspeed: Path | None = None,
    tool: Tool | None = None,
) -> tuple[Tool, ParsedJob]:
    """Return the job's tool and keys. `accelerate` and `deepspeed` replace the job's own files."""
    path = files.main
    text = files.replaced[path.name] if path.name in files.replaced else read_text(path)
    main = files.add(path.name, text, _syntax_of(path, text), path)
    with naming(path):
        if path.suffix == ".py":
            raise ScenarioError("Python is not read; give the script or recipe that starts it")
        job = (
            _open_script(main, files, draft)
            if main.syntax == "script"
            else _without_launcher(files, Keys.from_document(main), draft)
        )
        open_named_configs(job, accelerate, deepspeed)
        if not (tool := tool or next((each for each in TOOLS[::-1] if each.detect(job)), None)):
            raise ScenarioError(
                "not a job of Trainer, TRL, LLaMA-Factory, axolotl, Megatron-LM, ms-swift or "
                "torchtitan; `zsim init` takes a ds_config with --deepspeed, and accelerate's "
                "config with --accelerate"
            )
    job.fsdp_dialect = tool.fsdp_dialect
    return tool, job


def _without_launcher(files: JobFiles, keys: Keys, draft: Draft) -> ParsedJob:
    return ParsedJob(files, keys, [], Launcher("", Keys(keys.document)), Keys(keys.document), draft)


def without_job_file(draft: Draft) -> ParsedJob:
    """Return a job that has no keys, for a scenario that is built from flags."""
    return _without_launcher(
        JobFiles(Path("run.yaml")), Keys(Document("the command line", "", "yaml")), draft
    )


def open_named_configs(job: ParsedJob, accelerate: Path | None, deepspeed: Path | None) -> None:
    """Open the accelerate file, and add a ds_config from the command line to the keys."""
    given, flags = Document("the command line", "", "yaml"), job.launcher.keys
    if deepspeed:
        read_text(deepspeed)  # Says why it cannot be read.
        job.keys.statements["deepspeed"] = [
            Statement(deepspeed.absolute(), given, ("--deepspeed",))
        ]
    if job.launcher.name != "accelerate":
        flags = Keys(flags.document)
        if job.launcher.name in ("trl", "axolotl", ""):  # They pass these on to accelerate.
            flags.statements = {
                k: v
                for k, v in job.keys.statements.items()
                if k in ("num_processes", "num_machines")
            }
    named, file = flags.find("config_file") or job.keys.find("accelerate_config"), None
    if accelerate:
        file = job.files.add(accelerate.name, read_text(accelerate), "yaml", accelerate)
    elif named:
        job.files.replaced |= {
            name: text for name, text in TRL_CONFIGS.items() if name == named.value
        }
        file = named_document(named, job.files, "yaml", "--accelerate")
    elif (
        job.launcher.name == "accelerate"
        and not job.keys.has("deepspeed", "fsdp", "fsdp_config")
        and not flags.has("use_deepspeed", "use_fsdp", "multi_gpu")
    ):
        job.note(
            "Has this machine a default accelerate config? None is assumed; "
            "`zsim init` takes it with --accelerate."
        )
    job.accelerate = accelerate_keys(flags, file)


def _open_script(script: Document, files: JobFiles, draft: Draft) -> ParsedJob:
    """Return the job of the script's command that most likely starts the training."""
    if len(script.text) > _MOST_SCRIPT_BYTES:
        raise ScenarioError("the limit for a script is 1 MiB")

    def sourced(name: str) -> str | None:
        if not (path := files.find(name)) and "activate" not in name and "conda" not in name:
            draft.notes.append(
                f"Does {readable(name)} set anything that matters? It was not found."
            )
        return read_text(path, _MOST_SCRIPT_BYTES) if path else None

    slurm = slurm_settings(script)
    variables = slurm_variables(slurm) | {name: [value] for name, value in files.env.items()}
    script.script = interpret(script.text, variables, sourced)
    files.replaced = script.script.written | files.replaced
    launches = [
        (c, job) for c in script.script.commands if (job := _parse_launch(c, script, files, draft))
    ]
    configured = [(c, job) for c, job in launches if _has_settings(job)]
    batched = [(c, job) for c, job in configured if job.keys.has(*_BATCH_FLAGS)]
    likely = batched or [(c, j) for c, j in configured if j.launcher.name != "python"] or configured
    if not (likely or launches):
        raise ScenarioError(
            f"this script starts no training program that zsim knows{_why_no_launch(script)}"
        )
    script.command, job = (likely or launches)[0]
    job.launcher.slurm = slurm
    if likely[1:]:
        draft.notes.append(
            f"The script has {len(likely)} launches; that on line {script.command.line} is read."
        )
    _report_script_problems(script.script, draft)
    _add_config(job, script, script.command)
    return job


def _why_no_launch(script: Document) -> str:
    if placeholder := re.search(r"(?m)^[^#\n]*?(<\w[\w /-]*>)", script.text):
        return f"; to the shell {placeholder[1]} is a redirection, so put its value there"
    error_line = script.script and script.script.error_line
    return f"; line {error_line} or a later one could not be parsed" if error_line else ""


def _report_script_problems(script: Script, draft: Draft) -> None:
    for command in script.commands:
        if command.words[0].startswith("--"):
            draft.warnings.append(
                f"The shell ends the command before line {command.line}, so "
                f"{readable(command.words[0])} and what follows are lost. Look for a comment, "
                "a missing backslash, or a blank after one."
            )
    if script.error_line:
        draft.warnings.append(
            f"Line {script.error_line} or a later one could not be parsed, so check the values."
        )
    if script.guesses:
        draft.notes.append(
            "Is the script started with arguments or variables? Its conditions are decided as "
            f"without any, from line {script.guesses[0]} on."
        )


def _parse_launch(
    command: Command, script: Document, files: JobFiles, draft: Draft
) -> ParsedJob | None:
    script.command = command
    if not (parts := split_command(command.words, script)) or not parts[2]:
        return None
    name, flags, (program, *arguments) = parts
    named = [program, arguments[0]] if name == program else [readable(program)]
    keys = Keys.from_flags(arguments, script)
    for index, word in enumerate(arguments):
        follows_flag = index > 0 and arguments[index - 1].startswith("--")
        is_file = PurePosixPath(word).suffix in (".yaml", ".yml", ".json") and "=" not in word
        if is_file and not follows_flag:
            keys.add("config", Statement(word, script, (word,), command.line))
        elif pair := re.fullmatch(r"(\w+)=(.*)", word):  # LLaMA-Factory's overrides.
            keys.add(pair[1], Statement(pair[2], script, (pair[1],), command.line))
    stated = variable_keys(command.variables, script).find("CONFIG_FILE")
    if stated and program.endswith(".sh"):
        keys.add("config", stated)  # torchtitan's run_train.sh
    launcher = Launcher(name, flags, command.variables)
    return ParsedJob(files, keys, named, launcher, Keys(script), draft)


def _has_settings(job: ParsedJob) -> bool:
    has_keys = job.keys.has(*_TRAINER_KEYS, *_MEGATRON_KEYS, *_CONFIG_FLAGS, "model")
    return has_keys and not job.program[0].endswith("preprocess")


def _add_config(job: ParsedJob, script: Document, command: Command) -> None:
    stated = job.keys.find(*_CONFIG_FLAGS)
    if stated and (syntax := SYNTAXES.get(PurePosixPath(str(stated.value)).suffix)):
        job.keys = job.keys.over(Keys.from_document(named_document(stated, job.files, syntax)))
    pairs = zip(command.words, command.words[1:], strict=False)
    if loose := [word for before, word in pairs if is_unknown(word) and not before.startswith("-")]:
        job.note(f"Does {readable(loose[0])} hold more flags? It is taken as empty.")
