"""Record torchtitan's keys and defaults from the source of its `JobConfig`.

pip install --no-deps --target FOLDER torchtitan==0.2.2
python -P tests/recorders/keys/torchtitan.py FOLDER >tests/data/keys/torchtitan.json
"""

import ast
import json
import sys
from importlib.metadata import distributions
from pathlib import Path


def default_of(node):
    if not isinstance(node, ast.Call):
        return ast.literal_eval(node)
    factory = node.keywords[0].value  # field(default_factory=...)
    return ast.literal_eval(factory.body) if isinstance(factory, ast.Lambda) else []


def keys_of(classes, name, prefix=""):
    for field in classes[name].body:
        if not isinstance(field, ast.AnnAssign):
            continue
        if (kind := ast.unparse(field.annotation)) in classes:
            yield from keys_of(classes, kind, f"{prefix}{field.target.id}.")
        else:
            yield prefix + field.target.id, default_of(field.value)


if __name__ == "__main__":
    folder = sys.argv[1]
    (package,) = distributions(name="torchtitan", path=[folder])
    tree = ast.parse(Path(folder, "torchtitan/config/job_config.py").read_text())
    classes = {node.name: node for node in tree.body if isinstance(node, ast.ClassDef)}
    rows = (f"{json.dumps(k)}: {json.dumps(v)}" for k, v in keys_of(classes, "JobConfig"))
    print(f'{{"release": "{package.version}", "keys": {{', ",\n".join(rows), "}}", sep="\n")
