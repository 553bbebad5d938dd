"""A change to a job, as its user makes it. `launch.changes` works these out."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from zsim.gaps import Overrides
from zsim.scenario.loading import Scenario


class Lines(NamedTuple):
    """These lines change in one section of one file."""

    file: str
    section: str
    """This is the dotted key that holds them, or empty at the top of the file."""
    put: list[str]
    """Each replaces the line of its key, or is added."""
    removed: list[str]
    """These keys go."""
    is_new: bool
    """If true, the file does not exist yet."""


class Edit(NamedTuple):
    """An edit is a change as its user makes it: lines of their files, and overrides beside them."""

    scenario: Scenario
    """This is what the same command reads once the change is made."""
    change: Overrides
    """These overrides say the same, with whatever the tool's keys bring along."""
    flags: Overrides
    """No file holds these. For a scenario they are the whole change."""
    lines: tuple[Lines, ...] = ()
    files: Mapping[str, str] = {}
    """This has each changed file's new text."""
    diff: str | None = None
    is_of_job_file: bool = False

    def figures(self) -> dict[str, Any]:
        """Return the change as the JSON reports it."""
        return {
            "change": self.change,
            "flags": self.flags,
            "lines": [each._asdict() for each in self.lines],
            "diff": self.diff,
            "files": dict(self.files),
        }


def by_flags(scenario: Scenario, change: Overrides) -> Edit:
    """Return the edit that makes a change with overrides alone."""
    return Edit(scenario.choose(change), change, change)
