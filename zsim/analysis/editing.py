"""Chooses how a change is made to a job: by flags, or in the job's own files."""

from collections.abc import Callable
from functools import partial

from zsim.gaps import Overrides
from zsim.jobfiles.edits import Edit, by_flags
from zsim.scenario.loading import Scenario


def editing(scenario: Scenario) -> Callable[[Overrides], Edit]:
    """Return the function that makes a change. Only a job file imports the tools' writers."""
    if not scenario.origin.given:
        return partial(by_flags, scenario)
    from zsim.jobfiles.launch.changes import Editor

    return Editor(scenario).edit
