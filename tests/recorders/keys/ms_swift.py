"""Record the arguments of `swift rlhf` and `megatron rlhf`, which include those of `sft` and `pt`.

Usage: ms_swift.py FOLDER, where ms-swift is installed. Its classes are read without importing them,
and those that they inherit from Trainer are left to `trainer.py`.
"""

import ast
import json
import sys
from importlib.metadata import distributions
from pathlib import Path

CLASSES = {"swift": "RLHFArguments", "swift_megatron": "MegatronRLHFArguments"}


def default_of(node):
    if isinstance(node, ast.Call):
        stated = {keyword.arg: keyword.value for keyword in node.keywords}
        node = stated.get("default") or getattr(stated.get("default_factory"), "body", None)
    try:
        return ast.literal_eval(node)
    except ValueError:
        return None


def fields_of(name, classes):
    """Return the defaults of a dataclass, in which an earlier base wins over a later one."""
    if name not in classes:
        return {}
    fields = {}
    for base in reversed(classes[name].bases):
        fields |= fields_of(ast.unparse(base), classes)
    own = (line for line in classes[name].body if isinstance(line, ast.AnnAssign))
    return fields | {line.target.id: default_of(line.value) for line in own}


def classes_in(folder):
    trees = (ast.parse(path.read_text()) for path in sorted(folder.glob("swift/**/*arg*.py")))
    return {n.name: n for tree in trees for n in tree.body if isinstance(n, ast.ClassDef)}


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    release = next(iter(distributions(name="ms_swift", path=[str(folder)]))).version
    classes = classes_in(folder)
    tables = {table: fields_of(name, classes) for table, name in CLASSES.items()}
    one, other = tables.values()
    tables["swift_common"] = {k: v if v == other[k] else None for k, v in one.items() if k in other}
    for table, keys in tables.items():
        rows = ",\n".join(f'"{key}": {json.dumps(keys[key])}' for key in sorted(keys))
        (Path(__file__).parents[2] / f"data/keys/{table}.json").write_text(
            f'{{"release": "{release}", "keys": {{\n{rows}\n}}}}\n'
        )
