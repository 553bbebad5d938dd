"""One run, and one collective."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from zsim.api.result import Result
from zsim.hardware.collectives import OPS, collective_cost
from zsim.io.schema import Bytes, choose, parse, parse_value
from zsim.jobfiles.opening import load
from zsim.scenario.cluster import ClusterSection, with_calibration
from zsim.scenario.loading import ScenarioLike
from zsim.simulation import run


def simulate(scenario: ScenarioLike) -> Result:
    """Simulate a scenario, its path, or a dict shaped like the file."""
    return Result(run.simulate(load(scenario)))


def collective_time(cluster: Mapping[str, Any], op: str, size: int) -> float:
    """Seconds for one collective over all ranks of a `cluster` section, on `size` bytes in full."""
    machines = parse(ClusterSection, with_calibration(cluster, Path()), "cluster").build()
    size = parse_value(Bytes, size, "size")
    return collective_cost(
        machines, choose(op, OPS, "collective", "op"), size, machines.world
    ).seconds
