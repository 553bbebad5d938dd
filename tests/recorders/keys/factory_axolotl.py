"""Record the keys and defaults of LLaMA-Factory and axolotl from their classes' source.

Each pins libraries of its own, so they are parsed and not imported:

    pip install --no-deps --target FOLDER llamafactory==0.9.5 axolotl==0.21.0
    python tests/recorders/keys/factory_axolotl.py FOLDER
"""

import ast
import json
import sys
from pathlib import Path

DATA = Path(__file__).parents[2] / "data/keys"
FACTORY = ("Model", "Data", "Training", "Finetuning", "Generating")


def classes_in(files):
    nodes = (node for file in sorted(files) for node in ast.parse(file.read_text()).body)
    return {node.name: node for node in nodes if isinstance(node, ast.ClassDef)}


def default_of(value):
    """Return a field's default, or None if it is no literal."""
    if isinstance(value, ast.Call):
        value = next((k.value for k in value.keywords if k.arg == "default"), None)
    try:
        return ast.literal_eval(value)
    except ValueError:
        return None


def fields(classes, *names):
    """Return the fields of these classes and of their bases, under their aliases too."""
    found = {}
    for node in (classes[name] for name in names if name in classes):
        found |= fields(classes, *map(ast.unparse, node.bases))
        for each in (n for n in node.body if isinstance(n, ast.AnnAssign)):
            options = {k.arg: ast.unparse(k.value) for k in getattr(each.value, "keywords", ())}
            if options.get("init") != "False" and "ClassVar" not in ast.unparse(each.annotation):
                for name in (each.target.id, options.get("alias", each.target.id).strip("'")):
                    found[name] = default_of(each.value)
    return found


def llamafactory(package):
    classes = classes_in(package.glob("hparams/*_args.py"))
    return fields(classes, *(f"{name}Arguments" for name in FACTORY))


def axolotl(package):
    plugins = classes_in(package.glob("integrations/*/args.py"))
    schemas = classes_in(package.glob("utils/schemas/*.py"))
    arguments = [name for name in plugins if name.endswith("Args") and name != "CompressionArgs"]
    return fields(plugins, *arguments, "SwanLabConfig") | fields(schemas, "AxolotlInputConfig")


if __name__ == "__main__":
    for record in (llamafactory, axolotl):
        name = record.__name__
        info = next(i for folder in sys.argv[1:] for i in Path(folder).glob(f"{name}-*.dist-info"))
        keys = dict(sorted(record(info.parent / name).items()))
        lines = ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in keys.items())
        text = f'{{"release": "{info.stem.partition("-")[2]}", "keys": {{\n{lines}\n}}}}\n'
        (DATA / f"{name}.json").write_text(text)
