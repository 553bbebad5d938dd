"""What a run has to tell its reader besides its figures."""

from dataclasses import dataclass, field

from zsim.gaps import Gap


@dataclass
class Remarks:
    """These are a run's gaps, its warnings of likely mistakes, and notes on its answer.

    Whatever could change the answer is a gap, and never a warning or a note.
    """

    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    assumptions: dict[str, str] = field(default_factory=dict)
    """These defaults shaped the answer. They are listed by scenario key."""
    cannot_resume: str = ""
    """This clause says why the framework would fail to load its own checkpoint, if it would."""

    def drop_repeats(self) -> None:
        """Keep each remark once, since several pipeline stages may have made it."""
        self.warnings = list(dict.fromkeys(self.warnings))
        self.notes = list(dict.fromkeys(self.notes))
