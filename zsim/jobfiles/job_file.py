"""This module opens a config file or launch script, gathers its keys, and detects its tool."""

from pathlib import Path

from zsim.io.errors import ScenarioError
from zsim.io.files import naming, read_text
from zsim.jobfiles.documents import Document, JobFiles
from zsim.jobfiles.draft import Draft
from zsim.jobfiles.keys import Keys, Statement, named_document
from zsim.jobfiles.launchers import Launcher, put_allocator
from zsim.jobfiles.other_tools import READ_TOOLS, refuse_other_keys
from zsim.jobfiles.parsed_job import ParsedJob
from zsim.jobfiles.script_launches import Launch, Runs, open_launch, script_runs
from zsim.jobfiles.syntaxes import syntax_of
from zsim.jobfiles.tools import (
    automodel,
    axolotl,
    llamafactory,
    megatron,
    swift,
    swift_megatron,
    torchtitan,
    torchtune,
    trainer,
    trl,
    verl,
)
from zsim.jobfiles.tools.accelerate import TRL_CONFIGS, accelerate_keys
from zsim.jobfiles.tools.tool import Tool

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
    torchtune.TOOL,
    automodel.TOOL,
    verl.TOOL,
)
"""A plan goes to the first that can launch it, and a job to the last that detects it."""


def runs_of(files: JobFiles) -> Runs | None:
    """Return the ways in which the job file may run, or None if it is no script."""
    text = files.main_text()
    if files.main.suffix == ".py" or syntax_of(files.main, text) != "script":
        return None
    with naming(files.main):
        return script_runs(text, files)


def open_job(
    files: JobFiles,
    draft: Draft,
    accelerate: Path | None = None,
    deepspeed: Path | None = None,
    tool: Tool | None = None,
    launch: Launch | None = None,
) -> tuple[Tool, ParsedJob]:
    """Return the job's tool and keys. `accelerate` and `deepspeed` replace the job's own files.

    Of a script, `launch` is opened, or else its first launch.
    """
    path, text = files.main, files.main_text()
    main = files.add(path.name, text, syntax_of(path, text), path)
    with naming(path):
        if path.suffix == ".py":
            raise ScenarioError("Python is not read; give the script or recipe that starts it")
        if not launch and (runs := runs_of(files)):
            launch = Launch(runs.scripts[0].launches[0], runs.scripts[0])
        if launch:
            job = open_launch(launch, main, files, draft)
        else:
            job = _without_launcher(files, Keys.from_document(main), draft)
        refuse_other_keys(job.keys)
        put_allocator(draft, job.launcher)
        open_named_configs(job, accelerate, deepspeed)
        if not (tool := tool or next((each for each in TOOLS[::-1] if each.detect(job)), None)):
            raise ScenarioError(
                f"this is no scenario, and not a job of a tool that zsim reads: {READ_TOOLS}. "
                "A ds_config goes with --deepspeed, and accelerate's config with --accelerate"
            )
    job.fsdp_dialect = tool.fsdp_dialect
    _meet_repeated_keys(job, tool)
    return tool, job


def _meet_repeated_keys(job: ParsedJob, tool: Tool) -> None:
    config = job.keys.document
    for key, line in config.repeated.items():
        if tool.refuses_repeated_keys and config.syntax == "yaml":
            message = f"{tool.name} stops at a key that is stated twice; keep one"
            raise ScenarioError(message, key, str(config.path or config.name), line)
        job.warn(f"{key} is stated twice in {config.name}, and the one on line {line} counts.")


def _without_launcher(files: JobFiles, keys: Keys, draft: Draft) -> ParsedJob:
    launcher = Launcher("", Keys(keys.document), {k: [v] for k, v in files.env.items()})
    return ParsedJob(files, keys, [], launcher, Keys(keys.document), draft)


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
        file = job.files.open_path(accelerate, "yaml")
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
        job.gap(
            "--config_file",
            "accelerate takes the machine's default config if there is one, and that may shard",
            "less",
            settle="Give that file with --accelerate. If there is none, give --ignore config_file.",
        )
    job.accelerate = accelerate_keys(flags, file)
