"""A plan in the user's own job files, or else in new ones, checked by reading them back."""

import json
import math
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from zsim.io.errors import ScenarioError
from zsim.job.job import Job
from zsim.jobfiles.compose import Given, read_job
from zsim.jobfiles.documents import Document, JobFiles
from zsim.jobfiles.draft import Draft
from zsim.jobfiles.job_file import TOOLS, is_job_file, open_job
from zsim.jobfiles.launch.editing import before_and_after, changed_lines
from zsim.jobfiles.launch.plan import Plan, Values, base_model, is_fine_tuning, values_of
from zsim.jobfiles.launch.resizing import resize
from zsim.jobfiles.reading import Reading
from zsim.jobfiles.tools.tool import Tool
from zsim.jobfiles.tools.trainer_core import RECOMPUTATIONS
from zsim.scenario.loading import Origin, Scenario
from zsim.scenario.parallel import DEGREES
from zsim.simulation.prepare import prepare

_KEYWORDS = "keyword_arguments.json"


@dataclass(frozen=True)
class Launch:
    tool: str
    files: dict[str, str]
    """Whole texts by name, the job file first."""
    text: str
    """What to copy: the changed lines of the user's files, or else the new files."""
    notes: list[str] = field(default_factory=list)
    differences: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    """Where the files do not say what was planned: by key, the plan's value and theirs."""

    @property
    def exact(self) -> bool:
        return not self.differences


def tool_of(scenario: Scenario, job: Job) -> Tool | None:
    """Of the job file that the scenario was read from, if it was, as that file uses it."""
    if not (path := job_file_of(scenario)):
        return None
    tool, reading, _ = _read(JobFiles(path), scenario, job)
    return _as_used(tool, reading)


def _as_used(tool: Tool, reading: Reading) -> Tool:
    if tool.recomputations == RECOMPUTATIONS and not reading.keys.home.holds_json:
        tool = replace(tool, recomputations=("none", "full"))
    return replace(tool, name=reading.keys.tool, sample_sequences=2 if reading.has_pairs else 1)


def tools_for(framework: str, degrees: Collection[str]) -> list[Tool]:
    """Those for which a new job file could start such a plan."""
    return [tool for tool in TOOLS if tool.blank and tool.launches(framework, degrees)]


def launch_settings(scenario: Scenario) -> Launch:
    """Nothing is saved. Recomputation that a format lacks is rounded up, so the job still fits."""
    with scenario.origin.locating():
        job = prepare(scenario)
    plan, path = Plan(job, values_of(job), {}), job_file_of(scenario)
    if path:
        tool, reading, before = _read(JobFiles(path), scenario, job)
        if tool.launches(*_needs(plan)):
            return _written(
                _as_used(tool, reading), reading, replace(plan, before=before), scenario
            )
    tools = [t for t in tools_for(*_needs(plan)) if t.fine_tunes or not is_fine_tuning(job)]
    launches = [_new(tool, plan, scenario) for tool in tools]
    keywords = {} if plan["sharding.framework"] == "deepspeed" else {_KEYWORDS: _keywords(job)}
    if not launches:
        note = (
            f"No job file that zsim knows can start this plan, so these are the arguments of "
            f"{plan['sharding.framework']} itself; plan.yaml has the rest."
        )
        return Launch(plan["sharding.framework"], keywords, _listing(keywords), [note])
    best = min(launches, key=lambda launch: len(launch.differences))
    notes = [f"Your tool cannot start this plan, so it is written for {best.tool}."] if path else []
    notes.append("Add your data, tokenizer, learning rate and output folder.")
    if best.tool != "Trainer":
        notes.append(f"To start from trained weights, convert them to {best.tool}'s format.")
    return replace(best, files=best.files | keywords, notes=notes + best.notes)


def job_file_of(scenario: Scenario) -> Path | None:
    path = scenario.origin.file and scenario.origin.folder / scenario.origin.file
    return path if path and path.is_file() and is_job_file(path) else None


def _needs(plan: Plan) -> tuple[str, set[str]]:
    """The framework, and the degrees above 1."""
    used = {name for name in DEGREES if (plan[f"parallel.{name}"] or 1) > 1}
    framework = plan["sharding.framework"]
    if framework == "generic" and plan.job.settings.sharding.stage == 0:
        framework = "ddp"
    return framework, used


def _read(files: JobFiles, scenario: Scenario, job: Job) -> tuple[Tool, Reading, Values]:
    """What the files leave open, the plan supplies."""
    model, ranks = base_model(job), job.cluster.ranks
    if isinstance(model, str) and (job.folder / model).exists():
        model = job.folder / model
    for given in (Given(), Given(ranks=ranks), Given(model=model)):
        with suppress(ScenarioError):
            return _read_with(given, files, scenario)
    return _read_with(Given(model=model, ranks=ranks), files, scenario)


def _read_with(given: Given, files: JobFiles, scenario: Scenario) -> tuple[Tool, Reading, Values]:
    tool, reading = read_job(JobFiles(files.main, files.replaced), given)
    data = reading.draft.data(scenario.origin.folder)
    size = {k: v for k, v in data["cluster"].items() if k.startswith("ranks") and not given.ranks}
    data["cluster"] = {**scenario.data["cluster"], **size, "stragglers": None}
    read = Scenario(data, Origin(folder=scenario.origin.folder))
    return tool, reading, values_of(prepare(read))


def _new(tool: Tool, plan: Plan, scenario: Scenario) -> Launch:
    name, text = tool.blank or ("", "")
    reading = open_job(JobFiles(Path(name), {name: text}), Draft(), tool=tool)[1]
    return _written(tool, reading, plan, scenario)


def _written(tool: Tool, reading: Reading, plan: Plan, scenario: Scenario) -> Launch:
    notes = resize(reading, plan)
    tool.write(reading, plan)
    notes += reading.launch_notes
    texts: dict[str, tuple[str, str]] = {}
    for document in reversed(reading.files.documents):
        if document.edits:
            _point_to(document)
        if document.edits and not document.is_inline:
            texts[document.name] = before_and_after(document)
        elif document.path:
            texts[document.name] = document.text, document.text
    texts = dict(reversed(texts.items()))
    files = {name: after for name, (_, after) in texts.items()}
    changed = {name: after for name, (before, after) in texts.items() if before != after}
    if plan.before and changed.keys() - {reading.files.main.name}:
        notes.append("Changed files go by their bare names, so launch the job from their folder.")
    try:
        read = _read(JobFiles(reading.files.main, changed), scenario, plan.job)[2]
        differences = _differences(plan.values, read)
        notes += _said(differences, tool)
    except ScenarioError as error:
        differences = {error.key or "file": (None, None)}
        notes.append(f"These settings could not be read back, so check them by hand: {error}")
    text = changed_lines(texts) if plan.before else _listing(files)
    return Launch(tool.name, files, text, notes, differences)


def _point_to(document: Document) -> None:
    """Makes the key that names a changed document name its new text."""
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
    if named != document.name:
        parent.edits.setdefault(key, document.name)


def _differences(planned: Values, read: Values) -> dict[str, tuple[Any, Any]]:
    def agree(key: str) -> bool:
        if key.startswith("model."):  # Read from Megatron's flags, a model lacks a few vectors.
            return math.isclose(planned[key], read[key], rel_tol=1e-4)
        return planned.get(key) == read.get(key)

    return {key: (planned.get(key), read.get(key)) for key in planned | read if not agree(key)}


def _said(differences: dict[str, tuple[Any, Any]], tool: Tool) -> list[str]:
    listed = "; ".join(
        f"{key} is {json.dumps(theirs)}, not {json.dumps(ours)}"
        for key, (ours, theirs) in differences.items()
    )
    return (
        [f"{tool.name} has no setting for all of the plan. As written, {listed}."] if listed else []
    )


def _listing(files: dict[str, str]) -> str:
    return "\n".join(f"# {name}\n{text}" for name, text in files.items())


def _keywords(job: Job) -> str:
    """The framework's own arguments, for a script that calls it directly."""
    sharding, precision, sharers = (
        job.settings.sharding,
        job.workload.precision,
        job.data_group.size,
    )
    group = min(sharding.shard_group or sharers, sharers)
    implied: dict[str, dict[str, Any]] = {
        "fsdp": {
            "mesh_shape": [sharers // group, group],
            "param_dtype": precision.parameter,
            "reduce_dtype": precision.gradient,
        },
        "megatron": {
            "num_distributed_optimizer_instances": sharers // group,
            "grad_reduce_in_fp32": precision.gradient == "fp32",
        },
    }
    arguments = implied.get(sharding.framework, {}) | dict(sharding.options)
    return json.dumps(arguments, indent=2, default=str) + "\n"
