"""A script may start several jobs, or one of several. One is read, and the others bound it."""

from collections.abc import Callable, Iterable

from zsim.gaps import MOST_EXTREMES, Gap, Overrides
from zsim.io.errors import ScenarioError
from zsim.jobfiles.draft import Draft
from zsim.jobfiles.launchers import LAUNCH_VARIABLES
from zsim.jobfiles.parsed_job import ParsedJob
from zsim.jobfiles.script_launches import Launch, Runs
from zsim.jobfiles.shell.script import Script
from zsim.jobfiles.shell.unknown import readable
from zsim.jobfiles.tools.tool import Tool
from zsim.model.tensors import elements_of

_Read = tuple[Tool, ParsedJob]
_MOST_READ = 32


class _Reader:
    """This reads each distinct launch once."""

    def __init__(self, read: Callable[[Launch], _Read]) -> None:
        self.read = read
        self.known: dict[object, _Read | ScenarioError] = {}

    def jobs_of(self, script: Script) -> list[_Read | ScenarioError]:
        names = {}
        for command in script.launches:
            variables = str([command.variables.get(name) for name in LAUNCH_VARIABLES])
            name = (*command.words, variables, *script.written.items())
            if name not in self.known:
                self.known[name] = self._attempt(Launch(command, script))
            names[name] = self.known[name]
        return list(names.values())

    def _attempt(self, launch: Launch) -> _Read | ScenarioError:
        if len(self.known) >= _MOST_READ:
            return ScenarioError(f"the limit is {_MOST_READ} different launches")
        try:
            return self.read(launch)
        except ScenarioError as error:
            return error


def read_largest(runs: Runs, read: Callable[[Launch], _Read], choice: int | None = None) -> _Read:
    """Return the likeliest run's largest job, or that at `choice`, with gaps for the others."""
    reader, (likeliest, *others) = _Reader(read), runs.scripts
    siblings = reader.jobs_of(likeliest)
    chosen = _choose(siblings, choice, likeliest)
    by_condition: dict[str, list[_Read | ScenarioError]] = {}
    for script in others:
        theirs = reader.jobs_of(script)
        if any(each is chosen for each in theirs):
            siblings += theirs
        else:
            differing = (c for c, v in script.decisions.items() if likeliest.decisions[c] != v)
            by_condition.setdefault(next(differing), []).extend(theirs)
    job = chosen[1]
    command = job.files.documents[0].command
    several = Gap(
        key="launches",
        reason=f"the script starts several jobs, and the launch on line {command and command.line}"
        " is shown, as the largest",
        memory="more",  # If this job runs out of memory then so does the script.
        settle="Give zsim each launch alone.",
    )
    gaps = [_bounded(several, job.draft, siblings)]
    for condition, theirs in by_condition.items():
        gaps.append(_bounded(_condition_gap(condition, likeliest), job.draft, theirs))
    job.draft.gaps += filter(None, gaps)
    if not runs.is_complete:
        job.gap("conditions", "too many conditions touch the launch to try them all", "either")
    return chosen


def _choose(readings: list[_Read | ScenarioError], choice: int | None, script: Script) -> _Read:
    jobs = {n: each for n, each in enumerate(readings) if not isinstance(each, ScenarioError)}
    if isinstance(error := readings[0], ScenarioError) and not jobs:
        if file := next(filter(None, map(_missing_file, script.decisions)), None):
            error.message += f" ({file} was not found)"
        raise error
    if choice is None or choice not in jobs:
        choice = max(jobs, key=lambda index: _size(jobs[index][1]))
    jobs[choice][1].files.choice = choice
    return jobs[choice]


def _missing_file(condition: str) -> str:
    command, _, file = readable(condition).partition(" ")
    return file if command == "source" else ""


def _condition_gap(condition: str, script: Script) -> Gap:
    reason = f"the launch depends on `{readable(condition)}`, which only running it would tell"
    settle = "Give its variables with --env, or write its outcome into a copy of the script."
    if file := _missing_file(condition):
        reason = f"{file} was not found, and it may change the launch"
        settle = "Copy that file beside the script."
    key = f"line {script.conditions[condition][0]}"
    return Gap(key=key, reason=reason, memory="either", settle=settle)


def _size(job: ParsedJob) -> tuple[int, int]:
    """Return what a job's memory mostly grows with. A wrong order only costs firmness."""
    length, batch = (job.draft.get(f"training.{k}") for k in ("sequence_length", "micro_batch"))
    return elements_of(job.model.tensors), (length or 1) * (batch or 1)


def _bounded(gap: Gap, own: Draft, others: Iterable[_Read | ScenarioError]) -> Gap | None:
    """Return the gap with the other jobs as its extremes, or None if they equal this one.

    It has no bound if one of them could not be read, or has doubts of its own.
    """
    extremes: list[Overrides] = []
    usual = {(each.key, each.reason) for each in own.gaps}
    directions = [each for each in ("more", "less") if gap.may_need(each)]
    for other in others:
        if isinstance(other, ScenarioError):
            reason = f"{gap.reason}; another launch could not be read: {other.message}"
            return gap.model_copy(update={"reason": reason})
        draft = other[1].draft
        new = (each for each in draft.gaps if (each.key, each.reason) not in usual)
        if any(each.may_need(direction) for each in new for direction in directions):
            return gap
        if (overrides := _overrides(own, draft)) and overrides not in extremes:
            extremes.append(overrides)
    if len(extremes) > MOST_EXTREMES:
        return gap
    return gap.model_copy(update={"extremes": tuple(extremes)}) if extremes else None


def _overrides(draft: Draft, other: Draft) -> Overrides:
    """Return the overrides that turn one draft's scenario into the other's."""
    kept = other.entries.keys()
    gone = dict.fromkeys(_outermost(key, kept) for key in draft.entries if key not in kept)
    return gone | {key: other.get(key) for key in kept if other.get(key) != draft.get(key)}


def _outermost(key: str, kept: Iterable[str]) -> str:
    """Return the widest section around a key that holds none of the `kept` keys."""
    section = key.rpartition(".")[0]
    is_used = not section or any(each.startswith(f"{section}.") for each in kept)
    return key if is_used else _outermost(section, kept)
