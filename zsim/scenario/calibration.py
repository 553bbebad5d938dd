"""The file that `zsim calibrate` writes, and how a scenario's cluster builds on it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from zsim.io.errors import ScenarioError
from zsim.io.files import naming, read_text
from zsim.io.schema import Count, Section, parse, readable_up_to
from zsim.scenario.cluster import ClusterSection
from zsim.scenario.document import parse_document

VERSION = 1


class CalibrationFile(Section):
    """`zsim calibrate` writes this file."""
    version: Annotated[Count, readable_up_to(VERSION)]
    cluster: dict[str, Any]


def with_calibration(cluster: Any, folder: Path) -> Any:
    """Return a `cluster` section laid over the calibration file that it names, if any."""
    if not isinstance(cluster, Mapping) or not isinstance(cluster.get("calibration"), str):
        return cluster
    path = folder / cluster["calibration"]
    with naming(path):
        fitted = parse(CalibrationFile, parse_document(read_text(path), str(path))[0]).cluster
        device = parse(ClusterSection, {"ranks": 1} | fitted, "cluster").device
    if device.stated("matmul_efficiency") and not device.stated("dispatch_seconds"):
        # Fitted without a cost for the CPU, so its efficiencies include that.
        fitted["device"] |= {"dispatch_seconds": 0}
    own = parse(ClusterSection, cluster, "cluster").device
    if own.stated("preset") and own.preset != device.preset:
        message = f"is {own.preset}, but the calibration is of {device.preset}"
        raise ScenarioError(message, "cluster.device")
    stated = {k: v for k, v in cluster.items() if k != "device" or isinstance(v, Mapping)}
    both = (
        k for k in stated if isinstance(stated[k], Mapping) and isinstance(fitted.get(k), Mapping)
    )
    return fitted | stated | {key: {**fitted[key], **stated[key]} for key in both}
