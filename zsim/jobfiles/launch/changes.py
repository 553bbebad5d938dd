"""This module turns overrides of a scenario into lines of the job file that it was read from."""

import json
import shlex
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

from zsim.gaps import Overrides
from zsim.io.errors import ScenarioError
from zsim.job.job import Job
from zsim.jobfiles.documents import Document, JobFiles
from zsim.jobfiles.edits import Edit, Lines, by_flags
from zsim.jobfiles.launch.editing import changed_lines
from zsim.jobfiles.launch.settings import (
    differences_of,
    job_file_of,
    requirements_of,
    written_texts,
)
from zsim.jobfiles.planned import OPTIONS, PlannedSettings, Values, flat_settings
from zsim.jobfiles.reading import Given, read_job, scenario_of
from zsim.jobfiles.tools.tool import Tool
from zsim.model.precision import PRECISIONS
from zsim.scenario.loading import Scenario, setting_at
from zsim.simulation.prepare import prepare

_RANKS, _PRECISION = "cluster.ranks", "training.precision"
_BESIDE_THE_FILE = ("cluster.", "rl.")
"""These stay overrides where the tool has no key for them."""
_MUST_STAY = (
    *("model.trainable", "model.reference", "optimizer.name", "optimizer.clip_norm"),
    *("training.sequence_length", "training.micro_batch", "training.accumulation"),
    *("training.matmul_dtype", "sharding.framework", "sharding.stage"),
    f"{OPTIONS}zero_optimization.stage",
)


class Editor:
    """An editor makes changes to one job, in the keys of its own tool if it has one."""

    def __init__(self, scenario: Scenario) -> None:
        self.scenario, self._path = scenario, job_file_of(scenario)
        self._given: Given = scenario.origin.given or Given()

    def edit(self, change: Overrides) -> Edit:
        """Return the job with these overrides written into its files, and read back.

        Nothing is saved. A `ScenarioError` says that the job's tool cannot express the change.
        """
        plain = by_flags(self.scenario, change)
        if not self._path or not self.tool:
            return plain
        job = prepare(plain.scenario)
        plan = PlannedSettings(job, flat_settings(job), self._values)
        if not self.tool.launches(*requirements_of(plan)):
            raise ScenarioError(f"{self.tool.name} cannot launch this")
        tool, parsed = read_job(JobFiles(self._path), self._given)
        tool.write(parsed, plan)
        replace(plan, values=change, original={}).write_regular_keys(parsed.keys)
        texts, replaced = written_texts(parsed, plan, in_place=True)
        given = replace(self._given, ranks=change.get(_RANKS, self._given.ranks))
        read = scenario_of(JobFiles(self._path, replaced, parsed.files.choice), given)
        stated = self.scenario.overrides
        flags = {
            key: value
            for key, value in change.items()
            if key == _RANKS
            or any(_overlap(key, own) for own in stated)  # The command's own would win.
            or (key.startswith(_BESIDE_THE_FILE) and setting_at(read.settings, key) != value)
        }
        read = read.replace(stated).choose(flags) if stated or flags else read
        brought = _brought_along(change, plan, prepare(read))
        lines = tuple(each for document in parsed.files.documents for each in _lines(document))
        texts = {name: pair for name, pair in texts.items() if pair[0] != pair[1]}
        files = {name: after for name, (_, after) in texts.items()}
        diff = changed_lines(texts) if texts else None
        return Edit(read, change | brought, flags, lines, files, diff, is_of_job_file=True)

    @cached_property
    def tool(self) -> Tool | None:
        """Return the job file's tool, unless overrides have made a job that it cannot launch."""
        if not self._path:
            return None
        tool, parsed = read_job(JobFiles(self._path), self._given)
        own = requirements_of(PlannedSettings(self._job, self._values, {}))
        is_as_read = own[0] == parsed.draft.get("sharding.framework") and not any(
            key.startswith("parallel") for key in self.scenario.overrides
        )
        return tool if is_as_read or tool.launches(*own) else None

    @cached_property
    def _job(self) -> Job:
        return prepare(self.scenario)

    @cached_property
    def _values(self) -> Values:
        return flat_settings(self._job)


def _overlap(one: str, other: str) -> bool:
    return f"{one}.".startswith(f"{other}.") or f"{other}.".startswith(f"{one}.")


def _brought_along(change: Overrides, plan: PlannedSettings, read: Job) -> Overrides:
    """Return what the files say beyond the change, or raise if they fall short of it."""
    differences = differences_of(plan.values, flat_settings(read))
    for key in differences:
        is_asked = key in change and key != _PRECISION
        offloads = "offload" in key and plan.changes(key)
        if is_asked or offloads or key in _MUST_STAY:
            raise ScenarioError("the job's tool has no key for this", key)
    for key in change.keys() - plan.values.keys():
        is_plain = not key.startswith(("sharding", "parallel", "model.lora"))
        if is_plain and setting_at(read.settings, key) != setting_at(plan.job.settings, key):
            raise ScenarioError("the job's tool has no key for this", key)
    ours, theirs = plan.job.workload.precision, read.workload.precision
    is_wide = ours.master or ours.parameter == "fp32"
    if is_wide and not (theirs.master or theirs.parameter == "fp32"):
        raise ScenarioError("the job's tool would keep no weights in fp32", _PRECISION)
    brought = {
        key: value
        for key, (_, value) in differences.items()
        if key.startswith(("training.", "optimizer.", "checkpoint.", OPTIONS))
    }
    if _PRECISION in brought and theirs.name not in PRECISIONS:
        brought[_PRECISION] = theirs.model_dump(exclude_none=True)
    return brought


def _lines(document: Document) -> Iterator[Lines]:
    """Yield a document's edits by section. Those of a JSON text show in the key that holds it."""
    whole = {path: value for path, value in document.edits.items() if isinstance(value, dict)}
    edits = {
        path: value
        for path, value in ({} if document.is_inline else document.edits).items()
        if value is None or whole.get(path[:-1], {}).get(path[-1]) != value
    }
    for section in sorted(dict.fromkeys(path[:-1] for path in edits), key=len):
        own = {path[-1]: value for path, value in edits.items() if path[:-1] == section}
        put = [_line(document, name, value) for name, value in own.items() if value is not None]
        removed = [name for name, value in own.items() if value is None]
        yield Lines(document.name, ".".join(section), put, removed, not document.path)


def _line(document: Document, name: str, value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    if document.syntax == "json":
        return f'"{name}": {text}'
    if document.syntax == "toml":
        return f"{name} = {text}"
    if document.syntax == "yaml":
        is_word = isinstance(value, str) and shlex.quote(value) == value and value[:1].isalpha()
        return f"{name}: {value if is_word and value not in ('no', 'yes') else text}"
    words = [each if isinstance(each, str) else json.dumps(each) for each in _listed(value)]
    if not name.startswith("--"):
        return f"{name}={shlex.join(words)}"
    if document.has_dashes:
        name, words = name.replace("_", "-"), [] if isinstance(value, bool) else words
    return shlex.join([name, *words])


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
