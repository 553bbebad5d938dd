"""What a sweep does with `training.activation_memory`, which holds for one micro-batch only."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from zsim.io.units import format_bytes
from zsim.model.workload import Workload
from zsim.scenario.loading import Scenario
from zsim.simulation.prepare import prepare

_KEY = "training.activation_memory"
_UNSCALABLE = {
    "recompute": "recomputation",
    "recomputed_blocks": "recomputation",
    "precision": "precision",
    "fp8": "precision",
    "attention": "attention",
    "kernels": "kernels",
    "eager_kernels": "kernels",
    "compile": "kernels",
    "loss": "loss",
    "split": "parallelism",
}


def varied(base: Scenario, overrides: Mapping[str, Any]) -> Scenario:
    """`base` with the overrides, and its stated activations scaled to the new micro-batch's tokens.

    A warning says so, and names the other changes that the stated figure cannot follow.
    """
    scenario = base.replace(overrides)
    stated = base.settings.training.activation_memory
    if not stated or not overrides or {_KEY, "training"} & overrides.keys():
        return scenario
    # The settings alone would miss a micro-batch that a ds_config gives.
    before, after = prepare(base).workload, prepare(scenario).workload
    warnings = list(scenario.origin.warnings)
    if after.tokens != before.tokens:
        scaled = stated * after.tokens // before.tokens
        scenario = scenario.replace({_KEY: scaled})
        warnings.append(
            f"{_KEY} is scaled from {format_bytes(stated)} to {format_bytes(scaled)}, as a "
            f"micro-batch has {after.tokens:,} tokens instead of {before.tokens:,}."
        )
    if changes := _unscalable_changes(before, after):
        warnings.append(
            f"{_KEY} does not follow the change of {', '.join(changes)}, so this peak may be off."
        )
    return Scenario(scenario.data, replace(scenario.origin, warnings=tuple(warnings)))


def _unscalable_changes(before: Workload, after: Workload) -> list[str]:
    changed = (name for name in _UNSCALABLE if getattr(before, name) != getattr(after, name))
    return sorted({_UNSCALABLE[name] for name in changed})
