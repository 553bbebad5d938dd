"""Where scenarios come from: a file with flags, the user's job files, and live PyTorch objects."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from zsim.io.errors import ScenarioError
from zsim.io.progress import working
from zsim.jobfiles.opening import load
from zsim.model.readers.inline import VERSION
from zsim.model.readers.live import rows_of
from zsim.partition.functions import from_flag
from zsim.scenario.loading import Scenario
from zsim.scenario.loading import parse_axes as parse_axes
from zsim.scenario.loading import parse_overrides as parse_overrides


@working("reading")
def load_with_flags(
    file: Path | None,
    overrides: list[str] | None,
    model: str | None = None,
    ranks: int | None = None,
    device: str | None = None,
    accelerate: Path | None = None,
    deepspeed: Path | None = None,
    env: Sequence[str] = (),
    ignore: Sequence[str] = (),
) -> Scenario:
    """Load a file as the commands do, with `--set` and the flags of a job applied."""
    if model and os.path.exists(model):  # noqa: PTH110 - never raises
        model = str(Path(model).absolute())
    flags = {
        "model": model,
        "cluster.ranks": ranks,
        "cluster.device": device,
        "ignore": list(ignore) or None,
    }
    given = {key: value for key, value in flags.items() if value is not None}
    given |= parse_overrides(overrides or ())
    return load(file, given, accelerate=accelerate, deepspeed=deepspeed, env=_variables(env))


def _variables(assignments: Sequence[str]) -> dict[str, str]:
    parts = [assignment.partition("=") for assignment in assignments]
    for name, equals, _ in parts:
        if not (equals and name.isidentifier()):
            raise ScenarioError(f"expected NAME=VALUE, such as NNODES=4, not {name!r}", "--env")
    return {name: value for name, _, value in parts}


def parse_strategy(text: str | None) -> Any:
    """Return the strategy that a flag gives: a name, a map's path or FILE.py:FUNCTION."""
    return from_flag(text)


@working("reading")
def scenario_text(
    folder: Path,
    job_file: Path | None,
    nccl_log: Path | None,
    env: Sequence[str] = (),
    ignore: Sequence[str] = (),
    **flags: Any,
) -> tuple[str, list[str]]:
    """Return a scenario made from the user's own files, to be saved in `folder`, and warnings."""
    from zsim.jobfiles.reading import Given, compose

    given = Given(env=_variables(env), ignored=ignore, **flags)
    return compose(folder, given, job_file, nccl_log)


def from_torch(module: Any, optimizer: Any = None, sample: Any = None) -> dict[str, Any]:
    """Return an inventory for a scenario's `model` key, as plain data that JSON can hold.

    Ties and frozen flags come from the module, and groups from the optimizer. A parameter that
    the optimizer lacks counts as frozen.

    With a `sample` of forward's input, batch first (a tensor, a tuple of arguments or a dict of
    named ones), the inventory also holds a trace, which gives activations and time without torch.
    Only shapes are read from it. Nothing is computed, and the module may be on the meta device.
    """
    if not hasattr(module, "named_parameters"):
        raise ScenarioError(f"expected a torch.nn.Module, not {type(module).__name__}")
    groups = optimizer.param_groups if optimizer is not None else ()
    group_of = {id(p): number for number, group in enumerate(groups) for p in group["params"]}
    rows = rows_of(module)
    if foreign := group_of.keys() - {id(parameter) for _, parameter in rows}:
        message = f"the optimizer holds {len(foreign)} tensors that are not the module's"
        raise ScenarioError(f"{message}; was it built before the module was wrapped?")
    params = [
        {
            "name": row.name,
            "shape": list(row.shape),
            "requires_grad": row.trainable and (optimizer is None or id(parameter) in group_of),
            "tied_to": row.tied_to,
            "group": group_of.get(id(parameter)),
        }
        for row, parameter in rows
    ]
    inventory: dict[str, Any] = {"version": VERSION, "params": params}
    if hasattr(getattr(module, "config", None), "to_json_string"):
        inventory["config"] = json.loads(module.config.to_json_string(use_diff=False))
        if classes := [c for c in map(type, module.modules()) if _is_transformers_model(c)]:
            inventory["config"]["architectures"] = [classes[0].__name__]
    if sample is not None:
        from zsim.model.tracing.capture import capture
        from zsim.model.tracing.feeds import own_feed

        feed, micro_batch = own_feed(sample)
        inventory["trace"] = capture(module, feed, micro_batch, and_others=True).model_dump(
            mode="json"
        )
    return inventory


def _is_transformers_model(kind: type) -> bool:
    return kind.__module__.startswith("transformers.models.") and hasattr(kind, "from_pretrained")
