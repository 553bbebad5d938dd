"""What can be looked up without a job: the presets, the schema, and one collective's time."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from zsim.frameworks.registry import FRAMEWORKS
from zsim.hardware.collectives import OPS, collective_cost
from zsim.hardware.presets import NODES
from zsim.io.schema import Bytes, choose, parse, parse_value
from zsim.model.precision import PRECISIONS, Precision
from zsim.model.presets import PRESETS
from zsim.model.readers.sources import load_model
from zsim.model.tensors import elements_of
from zsim.partition.choice import STRATEGIES
from zsim.scenario.cluster import ClusterSection, with_calibration
from zsim.scenario.settings import Settings
from zsim.verification.faults import FAULTS


def collective_time(cluster: Mapping[str, Any], op: str, size: int) -> float:
    """Return the seconds of one collective on a buffer of `size` bytes, over all of a `cluster`."""
    machines = parse(ClusterSection, with_calibration(cluster, Path()), "cluster").build()
    size, op = parse_value(Bytes, size, "size"), choose(op, OPS, "collective", "op")
    slowness = machines.slowness_of(machines.world, 0)
    return collective_cost(machines, op, size, machines.world, slowness=slowness).seconds


def scenario_schema() -> dict[str, Any]:
    """Return the JSON Schema of a scenario file."""
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    described = Settings.model_json_schema()
    described["properties"]["$schema"] = {"type": "string", "description": "For editors."}
    return dialect | described | {"title": "zsim scenario"}


def _model_row(name: str) -> dict[str, Any]:
    """Only a trace could count the tensors of a model that is not built in."""
    if parameters := PRESETS[name].parameters:
        return {"name": name, "parameters": parameters, "tensors": None}
    tensors = load_model(name, Path(__file__).parent).tensors
    return {"name": name, "parameters": elements_of(tensors), "tensors": len(tensors)}


def named_presets() -> dict[str, list[dict[str, Any]]]:
    """Return everything that a scenario or a flag can name, as rows by kind."""
    stored = ("parameter", "gradient", "master", "moments")
    return {
        "models": [_model_row(name) for name in PRESETS],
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
