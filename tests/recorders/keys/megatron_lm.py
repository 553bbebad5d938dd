"""Record Megatron-LM's flags from its own parser. Needs megatron-core 0.17, torch and triton.

Wheels have the package `megatron.training` from release 0.17 on.
"""

import argparse
import json
from pathlib import Path

from megatron.core import __version__
from megatron.training.arguments import add_megatron_arguments

keys = {}
for action in add_megatron_arguments(argparse.ArgumentParser(add_help=False))._actions:
    is_switch = isinstance(action, argparse._StoreConstAction)
    default = False if is_switch else getattr(action.default, "name", action.default)
    keys |= {flag[2:].replace("-", "_"): default for flag in action.option_strings}
rows = ",\n".join(f'"{key}": {json.dumps(keys[key], default=str)}' for key in sorted(keys))
(Path(__file__).parents[2] / "data/keys/megatron.json").write_text(
    f'{{"release": "{__version__}", "keys": {{\n{rows}\n}}}}\n'
)
