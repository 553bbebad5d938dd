"""`zsim presets`."""

from pathlib import Path
from typing import Any

from zsim.cli.common import AsJson, print_json
from zsim.io.units import format_bandwidth, format_bytes


def presets(as_json: AsJson = False) -> None:
    """List the models, devices, precisions, partitions and frameworks that have names."""
    from zsim.report.console import show, table

    catalogue = _catalogue()
    if as_json:
        print_json(catalogue)
        return
    for kind, entries in catalogue.items():
        keys = list(entries[0])
        headers = [kind, *(key.removesuffix("_bytes").replace("_", " ") for key in keys[1:])]
        rows = [[_cell(key, entry[key]) for key in keys] for entry in entries]
        text_columns = sum(isinstance(value, str) for value in entries[0].values())
        show(table(headers, rows, text_columns))
        print()


def _catalogue() -> dict[str, list[dict[str, Any]]]:
    from zsim.frameworks.registry import FRAMEWORKS
    from zsim.hardware.presets import NODES
    from zsim.model.precision import PRECISIONS, Precision
    from zsim.model.presets import PRESETS
    from zsim.model.readers.sources import load_model
    from zsim.model.tensors import elements_of
    from zsim.partition.choice import STRATEGIES
    from zsim.verification.faults import FAULTS

    models = {name: load_model(name, Path(__file__).parent).tensors for name in PRESETS}
    stored = ("parameter", "gradient", "master", "moments")
    return {
        "models": [
            {"name": n, "parameters": elements_of(ts), "tensors": len(ts)}
            for n, ts in models.items()
        ],
        "devices": [
            {
                "name": name,
                "memory_bytes": node.device.memory,
                "peak_flops": node.device.peak_flops,
                "intra_node_bandwidth": node.intra_node.bandwidth,
            }
            for name, node in NODES.items()
        ],
        "precisions": [
            {"name": name}
            | {f: getattr(Precision.model_validate(name), f) or "none" for f in stored}
            for name in PRECISIONS
        ],
        "partitions": [
            {"name": n, "rule": str(s.__doc__).splitlines()[0]} for n, s in STRATEGIES.items()
        ],
        "frameworks": [{"name": name, "follows": f.follows} for name, f in FRAMEWORKS.items()],
        "faults": [{"name": name, "mistake": f.description} for name, f in FAULTS.items()],
    }


def _cell(key: str, value: Any) -> str:
    if key.endswith("_bytes"):
        return format_bytes(value)
    if key.endswith("_bandwidth"):
        return format_bandwidth(value)
    if key.endswith("_flops"):
        return f"{value / 1e12:,.1f} TFLOP/s"
    return value if isinstance(value, str) else f"{value:,}"
