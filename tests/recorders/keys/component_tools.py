"""Record the keys of torchtune, NeMo Automodel or verl, from their configs and config classes.

pip install --no-deps --target FOLDER torchtune==0.6.1 nemo-automodel==0.5.0 verl==0.9.1
python -P tests/recorders/keys/component_tools.py FOLDER TOOL >tests/data/keys/TOOL.json
"""

import ast
import json
import sys
from importlib.metadata import distributions
from pathlib import Path

from ruamel.yaml import YAML

SECTIONS = {
    **dict.fromkeys(("FSDP2Config", "DDPConfig", "ParallelismSizes"), "distributed"),
    "MoEParallelizerConfig": "distributed.moe",
    "PipelineConfig": "distributed.pipeline",
    "BackendConfig": "model.backend",
    "StepSchedulerConfig": "step_scheduler",
    "CheckpointingConfig": "checkpoint",
    "CompileConfig": "compile",
    "PeftConfig": "peft",
    "FP8Config": "fp8",
}


def leaves(data, prefix=""):
    for name, value in data.items():
        if isinstance(value, dict) and value:
            yield from leaves(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def torchtune(folder):
    """Its recipes have no schema, so these are the keys of its training configs."""
    yaml = YAML(typ="safe")
    yaml.allow_duplicate_keys = True
    for path in sorted(folder.glob("recipes/configs/**/*.yaml")):
        if {"model", "optimizer"} <= (config := yaml.load(path)).keys():
            yield from ((name, None) for name, _ in leaves(config))


def automodel(folder):
    for path in sorted(folder.glob("nemo_automodel/components/**/*.py")):
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ClassDef) and node.name in SECTIONS:
                for field in (each for each in node.body if isinstance(each, ast.AnnAssign)):
                    default = field.value.value if isinstance(field.value, ast.Constant) else None
                    yield f"{SECTIONS[node.name]}.{field.target.id}", default


def verl(folder):
    for name in ("megatron_trainer", "trainer"):
        config = YAML(typ="safe").load(folder / f"verl/trainer/config/_generated_ppo_{name}.yaml")
        yield from ((key, None if "${" in str(value) else value) for key, value in leaves(config))


if __name__ == "__main__":
    folder, tool = sys.argv[1:]
    release = next(each.version for each in distributions(path=[folder]) if tool in each.name)
    keys = dict({"torchtune": torchtune, "automodel": automodel, "verl": verl}[tool](Path(folder)))
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(keys[name])}" for name in sorted(keys))
    print(f'{{"release": "{release}", "keys": {{\n{lines}\n}}}}')
