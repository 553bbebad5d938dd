"""This module holds the files that make up one job, and the edits for copies of them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from zsim.io.files import read_text
from zsim.jobfiles.shell.script import Command, Script
from zsim.jobfiles.shell.unknown import after_unknown
from zsim.jobfiles.syntaxes import Syntax

KeyPath = tuple[str, ...]
_MOST_PARENTS = 6


@dataclass(eq=False)
class Document:
    """A document is one config file or script, or a JSON text inside one."""

    name: str
    text: str
    syntax: Syntax
    path: Path | None = None
    """This is None if the text stands inside another file, or is new."""
    named_at: "tuple[Document, KeyPath, object] | None" = None
    """These are the document and key that point to this one, and the value there."""
    edits: dict[KeyPath, Any] = field(default_factory=dict)
    """These are the new values by key. None removes a key."""
    is_inline: bool = False
    """If true, its key takes only the JSON text itself, and no path."""
    is_unsaved: bool = False
    """If true, `text` is an edit that the file at `path` does not have."""
    has_dashes: bool = False
    """If true, flags are spelt as in Megatron-LM: dashes between words, and bare switches."""
    takes_overrides: bool = False
    """If true, a new key goes to the launch as `name=value`, as Hydra takes it."""
    repeated: dict[str, int] = field(default_factory=dict)
    """These keys are stated again on these lines, and their last value counts."""
    script: Script | None = None
    command: Command | None = None
    """This is the script's command that launches the training."""

    @property
    def holds_json(self) -> bool:
        """Return whether a value can be JSON, which a command built as a string cannot quote."""
        return not self.command or self.command.end is not None


class JobFiles:
    """This opens a job's files. `replaced` maps names or paths to texts to read instead."""

    def __init__(
        self, main: Path, replaced: dict[str, str] | None = None, choice: int | None = None
    ) -> None:
        self.main, self.replaced = main, dict(replaced or {})
        self.choice = choice
        """This is the number of the script's launch that is read. None takes the largest."""
        self.documents: list[Document] = []
        self.env: Mapping[str, str] = {}
        """A script is started with these variables."""

    def main_text(self) -> str:
        """Return the text of the job file."""
        name = self.main.name
        return self.replaced[name] if name in self.replaced else read_text(self.main)

    def open(self, name: str, syntax: Syntax, named_in: Path | None) -> Document | None:
        """Open a file that the job names, or return None if it cannot be found."""
        if name in self.replaced:
            return self.add(Path(after_unknown(name)).name, self.replaced[name], syntax)
        path = self.find(name) or self.find(name, start=named_in)
        return self.open_path(path, syntax) if path else None

    def open_path(self, path: Path, syntax: Syntax) -> Document:
        """Open the file at this path, or the text that replaces it."""
        edited = self.replaced.get(str(path))
        document = self.add(path.name, read_text(path) if edited is None else edited, syntax, path)
        document.is_unsaved = edited is not None
        return document

    def add(self, name: str, text: str, syntax: Syntax, path: Path | None = None) -> Document:
        """Add a document under a name that no other has, and return it."""
        taken = [document.name for document in self.documents]
        while name in taken:
            name = f"other_{name}"
        self.documents.append(Document(name, text, syntax, path))
        return self.documents[-1]

    def named_by(self, document: Document, path: KeyPath) -> Document | None:
        """Return the document that a key points to, if it is open already."""
        named = (d for d in self.documents if d.named_at and d.named_at[:2] == (document, path))
        return next(named, None)

    def new(self, name: str, parent: Document, key: str, text: str = "{}\n") -> Document:
        """Return a JSON document that `key` will point to if anything is set in it."""
        path = (f"--{key}" if parent.syntax == "script" else key,)
        document = self.named_by(parent, path) or self.add(name, text, "json")
        document.named_at = parent, path, None
        return document

    def find(self, name: str, is_model: bool = False, start: Path | None = None) -> Path | None:
        """Return the path that the job means by `name`, or None if there is none.

        No file records the folder that the job is launched from. So the job file's folder is tried,
        then those above it, then the working folder, and last the bare name beside the job file.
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
