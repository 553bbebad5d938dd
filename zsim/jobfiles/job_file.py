"""Tells which tool a job file is for, and gathers its keys from the files that it names."""

import re
from pathlib import Path

from zsim.io.errors import ScenarioError
from zsim.io.files import naming, read_text
from zsim.jobfiles.documents import SYNTAXES, Document, JobFiles, Syntax
from zsim.jobfiles.draft import Draft
from zsim.jobfiles.job_script import MEGATRON_KEYS, TRAINER_KEYS, open_script
from zsim.jobfiles.keys import Keys, Stated, named_document
from zsim.jobfiles.launchers import Launcher
from zsim.jobfiles.reading import Reading
from zsim.jobfiles.tools import (
    axolotl,
    llamafactory,
    megatron_writing,
    swift,
    torchtitan_writing,
    trainer,
)
from zsim.jobfiles.tools.accelerate import TRL_CONFIGS, accelerate_keys
from zsim.jobfiles.tools.tool import Tool
from zsim.scenario.document import parse_document
from zsim.scenario.settings import Settings

TOOLS = (
    trainer.TOOL,
    torchtitan_writing.TOOL,
    megatron_writing.TOOL,
    llamafactory.TOOL,
    axolotl.TOOL,
    swift.TOOL,
)
_OF_A_JOB = re.compile(
    "model_name_or_path|base_model|per_device_train_batch_size|zero_optimization|distributed_type"
)


def syntax_of(path: Path, text: str) -> Syntax:
    suffix = Path(path.name.lower().removesuffix(".gz").removesuffix(".txt")).suffix
    return SYNTAXES.get(suffix) or ("script" if text.startswith("#!") else "yaml")


def is_job_file(path: Path) -> bool:
    """Otherwise it is taken as a scenario."""
    text = read_text(path)
    if syntax_of(path, text) in ("script", "toml") or path.suffix == ".py":
        return True
    if not _OF_A_JOB.search(text):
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
) -> tuple[Tool, Reading]:
    """`accelerate` and `deepspeed` replace the files that the job names."""
    path = files.main
    text = files.replaced[path.name] if path.name in files.replaced else read_text(path)
    main = files.add(path.name, text, syntax_of(path, text), path)
    with naming(path):
        if path.suffix == ".py":
            raise ScenarioError("Python is not read; give the script or recipe that starts it")
        job = (
            open_script(main, files, draft)
            if main.syntax == "script"
            else _bare(files, Keys.of_document(main), draft)
        )
        name_files(job, accelerate, deepspeed)
        if not (tool := tool or _tool_for(job)):
            raise ScenarioError(
                "not a job of Trainer, TRL, LLaMA-Factory, axolotl, Megatron-LM, ms-swift or "
                "torchtitan; `zsim init` takes a ds_config with --deepspeed, and accelerate's "
                "config with --accelerate"
            )
    return tool, job


def _bare(files: JobFiles, keys: Keys, draft: Draft) -> Reading:
    return Reading(files, keys, [], Launcher("", Keys(keys.home)), Keys(keys.home), draft)


def without_job_file(draft: Draft) -> Reading:
    return _bare(JobFiles(Path("run.yaml")), Keys(Document("the command line", "", "yaml")), draft)


def name_files(job: Reading, accelerate: Path | None, deepspeed: Path | None) -> None:
    """Opens the accelerate file, and puts a ds_config from the command line among the keys."""
    given, flags = Document("the command line", "", "yaml"), job.launcher.keys
    if deepspeed:
        read_text(deepspeed)  # Says why it cannot be read.
        job.keys.stated["deepspeed"] = [Stated(deepspeed.absolute(), given, ("--deepspeed",))]
    if job.launcher.name != "accelerate":
        flags = Keys(flags.home)
        if job.launcher.name in ("trl", "axolotl", ""):  # They pass these on to accelerate.
            flags.stated = {
                k: v for k, v in job.keys.stated.items() if k in ("num_processes", "num_machines")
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
        job.draft.notes.append(
            "Has this machine a default accelerate config? None is assumed; "
            "`zsim init` takes it with --accelerate."
        )
    job.accelerate = accelerate_keys(flags, file)


def _tool_for(job: Reading) -> Tool | None:
    keys, command = job.keys, job.program[:1]
    if keys.home.syntax == "toml":
        is_titan = keys.has("model.flavor", "training.seq_len", "training.local_batch_size")
        return torchtitan_writing.TOOL if is_titan else None
    if command == ["swift"]:
        return swift.TOOL
    if keys.has(*axolotl.OWN_KEYS) and keys.home.syntax != "script":
        return axolotl.TOOL
    if command == ["megatron"] or (keys.has(*MEGATRON_KEYS) and not keys.has(*TRAINER_KEYS)):
        return megatron_writing.TOOL if job.program else None
    if command in (["llamafactory-cli"], ["lmf"]) or (
        keys.has(*llamafactory.OWN_KEYS)
        and keys.has("model_name_or_path")
        and keys.has("dataset", *llamafactory.OWN_KEYS[:3])
    ):
        return llamafactory.TOOL
    return trainer.TOOL if keys.has(*TRAINER_KEYS) else None
