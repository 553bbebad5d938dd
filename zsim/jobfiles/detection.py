"""This module tells a job file from a scenario, without importing any tool's reader."""

import re
from pathlib import Path

from zsim.io.files import read_text
from zsim.jobfiles.syntaxes import syntax_of
from zsim.scenario.document import parse_document
from zsim.scenario.settings import Settings

_JOB_FILE_KEYS = re.compile(
    "model_name_or_path|base_model|per_device_train_batch_size|zero_optimization|distributed_type"
    "|tuner_type|train_type|rlhf_type|micro_batch_size"
    "|_component_|step_scheduler|actor_rollout_ref"
)
_TOP_KEY = re.compile(r"""(?m)^(?:\{|[ \t]*+(?=")|)["']?([\w.-]++)["']?[ \t]*+:""")
_SCENARIO_SECTIONS = {"cluster", "training", "sharding", "parallel", "gaps"}
"""A training tool's config has none of these, unless `other_tools` knows it."""
_MOST_SEARCHED = 100_000
_FOREIGN_KEYS = 3
"""A file with so many keys that no scenario has, and none of its sections, is not a scenario."""


def is_job_file(path: Path) -> bool:
    """Return whether the file is a training tool's own, and not a scenario."""
    text = read_text(path)
    if syntax_of(path, text) in ("script", "toml") or path.suffix == ".py":
        return True
    has_job_keys, own = _JOB_FILE_KEYS.search(text), Settings.model_fields.keys()
    if not has_job_keys and own >= {*_TOP_KEY.findall(text[:_MOST_SEARCHED])}:
        return False  # Spares a scenario a second parse.
    from zsim.jobfiles.other_tools import other_tool_with

    data, _ = parse_document(text, str(path), repeated={})
    if not isinstance(data, dict):
        return False
    inner = (f"{k}.{name}" for k, v in data.items() if isinstance(v, dict) for name in v)
    if other_tool_with([*map(str, data), *inner]):
        return True
    is_foreign = has_job_keys or len(data.keys() - own) >= _FOREIGN_KEYS
    return bool(is_foreign) and not data.keys() & _SCENARIO_SECTIONS
