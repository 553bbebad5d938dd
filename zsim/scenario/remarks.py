"""What a run has to tell its reader besides its figures."""

from dataclasses import dataclass, field


@dataclass
class Remarks:
    warnings: list[str] = field(default_factory=list)
    """Probably not what the user wants."""
    notes: list[str] = field(default_factory=list)
    """Worth knowing to read the answer."""
    assumptions: dict[str, str] = field(default_factory=dict)
    """Defaults that shaped the answer, by scenario key."""

    def drop_repeats(self) -> None:
        """Several pipeline ranks may have had the same to say."""
        self.warnings = list(dict.fromkeys(self.warnings))
        self.notes = list(dict.fromkeys(self.notes))
