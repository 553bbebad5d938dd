"""From live PyTorch objects to an inventory."""

import json
from typing import Any

from zsim.io.errors import ScenarioError
from zsim.model.readers.inline import VERSION
from zsim.model.readers.live import rows_of


def from_torch(module: Any, optimizer: Any = None, sample: Any = None) -> dict[str, Any]:
    """An inventory for a scenario's `model` key, as plain data that can be saved as JSON.

    Ties and frozen flags come from the module, and groups from the optimizer. A parameter that
    the optimizer lacks counts as frozen.

    With a `sample` of forward's input, batch first (a tensor, a tuple of arguments or a dict of
    named ones), the inventory also holds a trace, which gives activations and time without torch.
    Only shapes are read from it. Nothing is computed, and the module may be on the meta device.
    """
    if not hasattr(module, "named_parameters"):
        raise ScenarioError(f"expected a torch.nn.Module, not {type(module).__name__}")
    groups = optimizer.param_groups if optimizer is not None else ()
    numbers = {id(p): number for number, group in enumerate(groups) for p in group["params"]}
    rows = rows_of(module)
    if strangers := numbers.keys() - {id(parameter) for _, parameter in rows}:
        message = f"the optimizer holds {len(strangers)} tensors that are not the module's"
        raise ScenarioError(f"{message}; was it built before the module was wrapped?")
    params = [
        {
            "name": row.name,
            "shape": list(row.shape),
            "requires_grad": row.trainable and (optimizer is None or id(parameter) in numbers),
            "tied_to": row.tied_to,
            "group": numbers.get(id(parameter)),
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
