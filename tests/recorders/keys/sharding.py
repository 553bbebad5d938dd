"""Record the keys and defaults of accelerate, of each `fsdp_config`, and of DeepSpeed's config.

Run it beside accelerate, transformers and DeepSpeed, with the unpacked packages of transformers 5.6
and of axolotl: `python -m tests.recorders.keys.sharding TRANSFORMERS_5_6 AXOLOTL`.
"""

import ast
import dataclasses
import json
import sys
from importlib.metadata import version
from pathlib import Path

from accelerate.commands.config.config_args import ClusterConfig
from accelerate.commands.launch import launch_command_parser
from deepspeed.runtime import config, precision_config
from deepspeed.runtime.zero import config as zero
from deepspeed.runtime.zero import offload_config
from transformers import trainer_pt_utils

DATA = Path(__file__).parents[2] / "data/keys"


def plain(value):
    """Return a default as JSON has it. accelerate spells booleans and versions as text."""
    value = getattr(value, "value", value)
    if isinstance(value, str):
        return {"true": True, "false": False, "1": 1}.get(value, value)
    return value if isinstance(value, int | float) else None


def write(name, release, keys):
    lines = ",\n".join(f"  {json.dumps(k)}: {json.dumps(plain(keys[k]))}" for k in sorted(keys))
    (DATA / f"{name}.json").write_text(f'{{"release": "{release}", "keys": {{\n{lines}\n}}}}\n')


def fields(cls):
    return {field.name: field.default for field in dataclasses.fields(cls)}


def nodes(path, kind):
    return [node for node in ast.walk(ast.parse(Path(path).read_text())) if isinstance(node, kind)]


def record_accelerate():
    flags = {
        flag[2:].replace("-", "_"): action.default
        for action in launch_command_parser()._actions
        for flag in action.option_strings
        if flag.startswith("--")
    }
    fsdp = {name[5:]: flags.pop(name) for name in list(flags) if name.startswith("fsdp_")}
    write("accelerate", version("accelerate"), fields(ClusterConfig) | flags)
    write("fsdp_accelerate", version("accelerate"), fsdp)
    write("accelerator_config", version("transformers"), fields(trainer_pt_utils.AcceleratorConfig))


def trainer_fsdp_keys(package):
    """Return the keys that Trainer looks up in its `fsdp_config`, which has no class."""
    keys = {}
    for file in ("training_args.py", "trainer.py"):
        for call in nodes(package / file, ast.Call):
            if ast.unparse(call.func).endswith(("fsdp_config.get", "fsdp_config.setdefault")):
                name, default = [*(getattr(each, "value", None) for each in call.args), None][:2]
                if isinstance(name, str):
                    keys.setdefault(name, default)
    # Its type depends on FSDP's version, and its default on the words in `fsdp`.
    return keys | {"reshard_after_forward": None, "activation_checkpointing": False}


def release_of(package):
    return next(package.parent.glob(f"{package.name}-*.dist-info")).stem.partition("-")[2]


def record_axolotl(package):
    names = (node.target.id for node in nodes(package / "utils/schemas/fsdp.py", ast.AnnAssign))
    write("fsdp_axolotl", release_of(package), {n.removeprefix("fsdp_"): None for n in names})


def top_level_keys():
    """Return the keys that `DeepSpeedConfig` looks for in a config."""
    asked = {}

    class Spy(dict):
        def __contains__(self, key):
            asked[key] = None
            return super().__contains__(key)

        def get(self, key, default=None):
            return self[key] if key in self else default  # noqa: SIM401

        def keys(self):
            return self

    config.DeepSpeedConfig(Spy(train_batch_size=1))
    return asked


def record_deepspeed():
    sections = {
        "zero_optimization": zero.DeepSpeedZeroConfig,
        "zero_optimization.offload_param": offload_config.DeepSpeedZeroOffloadParamConfig,
        "zero_optimization.offload_optimizer": offload_config.DeepSpeedZeroOffloadOptimizerConfig,
        "bf16": precision_config.DeepSpeedBF16Config,
        "fp16": precision_config.DeepSpeedFP16Config,
    }
    keys = top_level_keys()
    for section, cls in sections.items():
        keys |= {f"{section}.{f.alias or n}": f.default for n, f in cls.model_fields.items()}
    write("deepspeed", version("deepspeed"), keys)


if __name__ == "__main__":
    older, axolotl = map(Path, sys.argv[1:])
    record_accelerate()
    for name, package in (
        ("fsdp_trainer", Path(trainer_pt_utils.__file__).parent),
        ("fsdp_trainer_5_6", older),
    ):
        write(name, release_of(package), trainer_fsdp_keys(package))
    record_axolotl(axolotl)
    record_deepspeed()
