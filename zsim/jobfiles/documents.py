"""The files that make up one job, and the changes that are to be made to copies of them."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from zsim.io.files import read_text
from zsim.jobfiles.shell.script import Command, Script
from zsim.jobfiles.shell.unknown import after_unknown

Syntax = Literal["yaml", "json", "toml", "script"]
KeyPath = tuple[str, ...]
SYNTAXES: dict[str, Syntax] = {
    **{".yaml": "yaml", ".yml": "yaml", ".json": "json", ".toml": "toml"},
    **{".sh": "script", ".bash": "script", ".sbatch": "script", ".slurm": "script"},
}
_MOST_PARENTS = 6


@dataclass(eq=False)
class Document:
    name: str
    text: str
    syntax: Syntax
    path: Path | None = None
    """None where the text stands inside another file, or is new."""
    named_at: "tuple[Document, KeyPath, object] | None" = None
    """The document and key that point to this one, and the value there."""
    edits: dict[KeyPath, Any] = field(default_factory=dict)
    """None removes a key."""
    is_inline: bool = False
    """Whether its key takes only the JSON text itself, and no path."""
    has_dashes: bool = False
    """Whether its flags are spelt as Megatron-LM's: dashes between words, and switches bare."""
    script: Script | None = None
    command: Command | None = None
    """The script's launch."""

    @property
    def holds_json(self) -> bool:
        """A command that is put together as a string has no one way to quote it."""
        return not self.command or self.command.end is not None


class JobFiles:
    def __init__(self, main: Path, replaced: dict[str, str] | None = None) -> None:
        """`replaced` has texts that are read in place of files, by the name that the job uses."""
        self.main, self.replaced = main, dict(replaced or {})
        self.documents: list[Document] = []

    def open(self, name: str, syntax: Syntax, named_in: Path | None) -> Document | None:
        """A file that the job names, if it can be found from the job file or from `named_in`."""
        if name in self.replaced:
            return self.add(Path(after_unknown(name)).name, self.replaced[name], syntax)
        path = self.find(name) or self.find(name, start=named_in)
        return self.add(path.name, read_text(path), syntax, path) if path else None

    def add(self, name: str, text: str, syntax: Syntax, path: Path | None = None) -> Document:
        taken = [document.name for document in self.documents]
        while name in taken:
            name = f"other_{name}"
        self.documents.append(Document(name, text, syntax, path))
        return self.documents[-1]

    def named_by(self, document: Document, path: KeyPath) -> Document | None:
        """The one that a key points to, if it is open already."""
        named = (d for d in self.documents if d.named_at and d.named_at[:2] == (document, path))
        return next(named, None)

    def new(self, name: str, home: Document, key: str, text: str = "{}\n") -> Document:
        """A JSON file that `key` will point to if anything is set in it."""
        path = (f"--{key}" if home.syntax == "script" else key,)
        document = self.named_by(home, path) or self.add(name, text, "json")
        document.named_at = home, path, None
        return document

    def find(self, name: str, is_model: bool = False, start: Path | None = None) -> Path | None:
        """Paths start where the job is launched, which no file records.

        So the job file's folder is tried, then those above it, then the working folder. Last, for
        a file, comes its bare name beside the job file.
        """
        known = after_unknown(name)
        path = Path(known if known == name else known.lstrip("/"))
        folder = (start or self.main).absolute().parent
        places = [each / path for each in (folder, *folder.parents[:_MOST_PARENTS], Path.cwd())]
        for place in places if is_model else (*places, folder / path.name):
            try:
                if path.name and (place.expanduser().exists() if is_model else place.is_file()):
                    return place
            except (OSError, ValueError):
                continue
        return None
