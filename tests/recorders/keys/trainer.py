"""Record the keys and defaults of transformers' TrainingArguments, and of TRL's classes.

Run it beside transformers and TRL: `python -m tests.recorders.keys.trainer`.
"""

import dataclasses
import enum
import importlib
import json
import pkgutil
from pathlib import Path

import transformers
import trl
import trl.experimental

DATA = Path(__file__).parents[2] / "data/keys"


def defaults(*classes):
    """Return each field's default. Where the classes differ, the first one's stands."""
    found = {}
    for field in (f for cls in classes for f in dataclasses.fields(cls) if f.init):
        value = field.default
        if field.default_factory is not dataclasses.MISSING:
            value = field.default_factory()
        value = value.value if isinstance(value, enum.Enum) else value
        found.setdefault(field.name, None if value is dataclasses.MISSING else value)
    return found


def configs(module):
    members = (getattr(module, name) for name in dir(module) if name.endswith("Config"))
    return [c for c in members if dataclasses.is_dataclass(c) and c.__module__.startswith("trl")]


def trl_classes():
    classes = [trl.SFTConfig, trl.DPOConfig, *configs(trl), trl.ScriptArguments]
    for package in pkgutil.iter_modules(trl.experimental.__path__):
        try:
            classes += configs(importlib.import_module(f"trl.experimental.{package.name}"))
        except ImportError as error:
            print(f"{package.name} is left out: {error}")
    return list(dict.fromkeys(classes))


def write(name, release, keys):
    record = {"release": release, "keys": dict(sorted(keys.items()))}
    lines = ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in record["keys"].items())
    (DATA / f"{name}.json").write_text(f'{{"release": "{release}", "keys": {{\n{lines}\n}}}}\n')


if __name__ == "__main__":
    write("trainer", transformers.__version__, defaults(transformers.Seq2SeqTrainingArguments))
    write("trl", trl.__version__, defaults(*trl_classes()))
