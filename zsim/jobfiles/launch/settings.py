"""This module writes a plan into the user's job files or new ones, and reads it back to check."""

import json
import math
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from zsim.io.errors import ScenarioError, counted
from zsim.job.job import Job
from zsim.jobfiles.detection import is_job_file
from zsim.jobfiles.documents import Document, JobFiles
from zsim.jobfiles.draft import Draft
from zsim.jobfiles.job_file import TOOLS, open_job
from zsim.jobfiles.launch.editing import SBATCH, before_and_after, changed_lines
from zsim.jobfiles.launchers import variable_keys
from zsim.jobfiles.parsed_job import ParsedJob
from zsim.jobfiles.planned import PlannedSettings, Values, base_model, flat_settings, is_fine_tuning
from zsim.jobfiles.reading import Given, read_job
from zsim.jobfiles.tools.tool import Tool
from zsim.jobfiles.tools.trainer_core import RECOMPUTATIONS
from zsim.scenario.cluster import ALLOCATOR, EXPANDABLE_SEGMENTS
from zsim.scenario.loading import Origin, Scenario
from zsim.scenario.parallel import DEGREES
from zsim.simulation.prepare import prepare

_KEYWORDS = "keyword_arguments.json"


@dataclass(frozen=True)
class Launch:
    """These are the job files that start a plan under one tool."""

    tool: str
    files: dict[str, str]
    """These are whole texts by name, the job file first."""
    text: str
    """The user copies this: the changed lines of their files, or else the new files."""
    notes: list[str] = field(default_factory=list)
    differences: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    """For each key that the files cannot express, this has the plan's value and theirs."""

    @property
    def exact(self) -> bool:
        """Return whether the files say exactly what was planned."""
        return not self.differences


def tool_of(scenario: Scenario, job: Job) -> Tool | None:
    """Return the tool of the job file that the scenario was read from, or None."""
    if not (path := job_file_of(scenario)):
        return None
    tool, parsed, _ = _read_settings(JobFiles(path), scenario, job)
    return _as_used(tool, parsed)


def _as_used(tool: Tool, parsed: ParsedJob) -> Tool:
    """Return the tool under the name and limits that it has in this job."""
    if tool.recomputations == RECOMPUTATIONS and not parsed.keys.document.holds_json:
        tool = replace(tool, recomputations=("none", "full"))
    return replace(tool, name=parsed.keys.tool, sample_sequences=2 if parsed.has_pairs else 1)


def tools_for(framework: str, degrees: Collection[str]) -> list[Tool]:
    """Return the tools for which a new job file could start such a plan."""
    return [tool for tool in TOOLS if tool.blank and tool.launches(framework, degrees)]


def launch_settings(scenario: Scenario) -> Launch:
    """Return the files that start this scenario, without saving them.

    Recomputation that a tool cannot express is rounded up, so that the job still fits.
    """
    with scenario.origin.locating():
        job = prepare(scenario)
    plan, path = PlannedSettings(job, flat_settings(job), {}), job_file_of(scenario)
    if path:
        tool, parsed, original = _read_settings(JobFiles(path), scenario, job)
        if tool.launches(*requirements_of(plan)):
            plan = replace(plan, original=original)
            return _write_launch(_as_used(tool, parsed), parsed, plan, scenario)
    tools = [
        t for t in tools_for(*requirements_of(plan)) if t.fine_tunes or not is_fine_tuning(job)
    ]
    launches = [_launch_from_blank(tool, plan, scenario) for tool in tools]
    framework = plan["sharding.framework"]
    keywords = {} if framework == "deepspeed" else {_KEYWORDS: _framework_arguments(job)}
    if not launches:
        note = (
            f"No job file that zsim knows can start this plan, so these are the arguments of "
            f"{framework} itself; plan.yaml has the rest."
        )
        return Launch(framework, keywords, _listing(keywords), [note])
    best = min(launches, key=lambda launch: len(launch.differences))
    notes = [f"Your tool cannot start this plan, so it is written for {best.tool}."] if path else []
    notes.append("Add your data, tokenizer, learning rate and output folder.")
    if best.tool not in ("Trainer", "TRL"):
        notes.append(f"To start from trained weights, convert them to {best.tool}'s format.")
    return replace(best, files=best.files | keywords, notes=notes + best.notes)


def job_file_of(scenario: Scenario) -> Path | None:
    """Return the job file that the scenario was read from, or None."""
    path = scenario.origin.file and scenario.origin.folder / scenario.origin.file
    return path if path and path.is_file() and is_job_file(path) else None


def requirements_of(plan: PlannedSettings) -> tuple[str, set[str]]:
    """Return the plan's framework, and the names of its degrees above 1."""
    used = {name for name in DEGREES if (plan[f"parallel.{name}"] or 1) > 1}
    framework = plan["sharding.framework"]
    if framework == "generic" and plan.job.settings.sharding.stage == 0:
        framework = "ddp"
    return framework, used


def _read_settings(files: JobFiles, scenario: Scenario, job: Job) -> tuple[Tool, ParsedJob, Values]:
    """Read the files, and take the model or the rank count from `job` if they lack it."""
    model, ranks = base_model(job), job.cluster.ranks
    if isinstance(model, str) and (job.folder / model).exists():
        model = job.folder / model
    bare = Given(env=scenario.origin.given.env if scenario.origin.given else {})
    for given in (bare, replace(bare, ranks=ranks), replace(bare, model=model)):
        with suppress(ScenarioError):
            return _read_with(given, files, scenario)
    return _read_with(replace(bare, model=model, ranks=ranks), files, scenario)


def _read_with(given: Given, files: JobFiles, scenario: Scenario) -> tuple[Tool, ParsedJob, Values]:
    tool, parsed = read_job(JobFiles(files.main, files.replaced, files.choice), given)
    data = parsed.draft.data(scenario.origin.folder)
    size = {k: v for k, v in data["cluster"].items() if k.startswith("ranks") and not given.ranks}
    data["cluster"] = {**scenario.data["cluster"], **size, "stragglers": None, "slow_nodes": None}
    read = Scenario(data, Origin(folder=scenario.origin.folder))
    return tool, parsed, flat_settings(prepare(read))


def _launch_from_blank(tool: Tool, plan: PlannedSettings, scenario: Scenario) -> Launch:
    name, text = tool.blank or ("", "")
    parsed = open_job(JobFiles(Path(name), {name: text}), Draft(), tool=tool)[1]
    return _write_launch(tool, parsed, plan, scenario)


def _write_launch(
    tool: Tool, parsed: ParsedJob, plan: PlannedSettings, scenario: Scenario
) -> Launch:
    tool.write(parsed, plan)
    notes = [_size_note(plan), *parsed.launch_notes]
    texts, changed = written_texts(parsed, plan)
    files = {name: after for name, (_, after) in texts.items()}
    if plan.original and changed.keys() - {parsed.files.main.name}:
        notes.append("Changed files go by their bare names, so launch the job from their folder.")
    if plan.original and (given := scenario.origin.given) and (given.accelerate or given.deepspeed):
        named = (given.accelerate or given.deepspeed).name
        notes.append(f"These files state the sharding, so launch the job without {named}.")
    if plan.job.cluster.device.allocator == "expandable" != parsed.draft.get(ALLOCATOR):
        notes.append(f"Export {EXPANDABLE_SEGMENTS}.")
    try:
        written = JobFiles(parsed.files.main, changed, parsed.files.choice)
        read = _read_settings(written, scenario, plan.job)[2]
        if differences := differences_of(plan.values, read):
            notes.append(_differences_note(differences, tool))
    except ScenarioError as error:
        differences = {error.key or "file": (None, None)}
        notes.append(f"These settings could not be read back, so check them by hand: {error}")
    text = changed_lines(texts) if plan.original else _listing(files)
    return Launch(tool.name, files, text, notes, differences)


def written_texts(
    parsed: ParsedJob, plan: PlannedSettings, in_place: bool = False
) -> tuple[dict[str, tuple[str, str]], dict[str, str]]:
    """Return each file's text before and after a writer's edits, and `JobFiles.replaced` for them.

    Changed files are taken to be copies in one folder, unless they are edited `in_place`.
    """
    _write_size(parsed, plan)
    texts: dict[str, tuple[str, str]] = {}
    replaced: dict[str, str] = {}
    for document in reversed(parsed.files.documents):
        stays = in_place and document.path and document.path != parsed.files.main
        if document.edits and not stays:
            _update_reference(document)
        if document.edits and not document.is_inline:
            before, after = texts[document.name] = before_and_after(document)
            if before != after:
                replaced[str(document.path) if stays else document.name] = after
        elif document.path:
            texts[document.name] = document.text, document.text
    return dict(reversed(texts.items())), replaced


def _update_reference(document: Document) -> None:
    """Make the key that names a changed document name its new text."""
    if not document.named_at:
        return
    parent, key, named = document.named_at
    if document.is_inline:
        content = json.loads(before_and_after(document)[1])
        parent.edits.setdefault(key, json.dumps(content) if content else None)
        return
    if named and not document.path:
        # Under its old name the tool would take its built-in file, or the script write it again.
        document.name = f"planned_{Path(document.name).stem}.{document.syntax}"
    if parent.syntax == "script":  # The name may land between any quotes, so it must need none.
        document.name = re.sub(r"[^\w.-]", "_", document.name, flags=re.ASCII)
    if named != document.name:
        parent.edits.setdefault(key, document.name)


def differences_of(planned: Values, read: Values) -> dict[str, tuple[Any, Any]]:
    """Return both values of each key on which two `flat_settings` disagree."""

    def agree(key: str) -> bool:
        if key.startswith("model."):  # Read from Megatron's flags, a model lacks a few vectors.
            return math.isclose(planned[key], read[key], rel_tol=1e-4)
        if (planned.get(key), read.get(key)) == ("blocks", "blocks-and-ends"):
            return True  # The tool makes smaller units than were planned for.
        return planned.get(key) == read.get(key)

    return {key: (planned.get(key), read.get(key)) for key in planned | read if not agree(key)}


def _differences_note(differences: dict[str, tuple[Any, Any]], tool: Tool) -> str:
    listed = "; ".join(
        f"{key} is {json.dumps(theirs)}, not {json.dumps(ours)}"
        for key, (ours, theirs) in differences.items()
    )
    return f"{tool.name} cannot express all of the plan. As written, {listed}."


def _listing(files: dict[str, str]) -> str:
    return "\n".join(f"# {name}\n{text}" for name, text in files.items())


def _framework_arguments(job: Job) -> str:
    """Return the framework's own arguments as JSON, for a script that calls it directly."""
    sharding, precision = job.settings.sharding, job.workload.precision
    shard_ranks = job.data_group.size
    group = min(sharding.shard_group or shard_ranks, shard_ranks)
    implied: dict[str, dict[str, Any]] = {
        "fsdp": {
            "mesh_shape": [shard_ranks // group, group],
            "param_dtype": precision.parameter,
            "reduce_dtype": precision.gradient,
        },
        "megatron": {
            "num_distributed_optimizer_instances": shard_ranks // group,
            "grad_reduce_in_fp32": precision.gradient == "fp32",
        },
    }
    arguments = implied.get(sharding.framework, {}) | dict(sharding.options)
    return json.dumps(arguments, indent=2, default=str) + "\n"


def _write_size(parsed: ParsedJob, plan: PlannedSettings) -> None:
    """Write the plan's nodes and GPUs wherever the launch states them."""
    ranks, per_node = plan["cluster.ranks"], plan["cluster.ranks_per_node"]
    nodes, launcher = plan.job.cluster.nodes, parsed.launcher
    if plan.changes("cluster."):
        variables = variable_keys(launcher.variables, launcher.keys.document)
        exported = {} if launcher.keys.statements else {"NNODES": nodes, "NPROC_PER_NODE": per_node}
        for keys, sizes in (
            (launcher.keys, {"nnodes": nodes, "nproc_per_node": per_node}),
            (launcher.keys, {"num_nodes": nodes, "num_gpus": per_node}),
            (parsed.accelerate, {"num_machines": nodes, "num_processes": ranks}),
            (variables, exported),
        ):
            for name in filter(keys.has, sizes):
                keys.set(sizes[name], name)
        _write_slurm_size(parsed, plan)


def _size_note(plan: PlannedSettings) -> str:
    nodes, per_node = plan.job.cluster.nodes, plan["cluster.ranks_per_node"]
    was_one_node = plan.original.get("cluster.ranks") == plan.original.get("cluster.ranks_per_node")
    more = " Give each node the node count, its own rank and the first node's address."
    size = f"{counted(nodes, 'node')} of {counted(per_node, 'GPU')}"
    return f"Launch it on {size}.{more if nodes > 1 and was_one_node else ''}"


def _write_slurm_size(parsed: ParsedJob, plan: PlannedSettings) -> None:
    """Have Slurm start a task for each GPU, or else as many on each node as before."""
    slurm, cluster = parsed.launcher.slurm, plan.job.cluster
    sizes = {"nodes": cluster.nodes, "gpus_per_node": cluster.ranks_per_node, "gpus": cluster.ranks}
    if parsed.launcher.name == "srun":
        sizes |= {"ntasks_per_node": cluster.ranks_per_node, "ntasks": cluster.ranks}
    elif {"nodes", "ntasks"} <= slurm.keys():
        sizes["ntasks"] = max(1, slurm["ntasks"].value // slurm["nodes"].value) * cluster.nodes
    for name in sizes.keys() & slurm.keys():
        parsed.files.documents[0].edits[SBATCH + name,] = sizes[name]
