"""The syntaxes in which job files are written."""

from pathlib import Path
from typing import Literal

Syntax = Literal["yaml", "json", "toml", "script"]
SYNTAXES: dict[str, Syntax] = {
    **{".yaml": "yaml", ".yml": "yaml", ".json": "json", ".toml": "toml"},
    **{".sh": "script", ".bash": "script", ".sbatch": "script", ".slurm": "script"},
}


def syntax_of(path: Path, text: str) -> Syntax:
    """Return the syntax that a file's name or first line shows."""
    suffix = Path(path.name.lower().removesuffix(".gz").removesuffix(".txt")).suffix
    return SYNTAXES.get(suffix) or ("script" if text.startswith("#!") else "yaml")
