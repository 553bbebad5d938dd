"""This module turns a user's measurements into a calibrated `cluster` section."""

import json
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from zsim.calibration.constants import (
    fit_caveats,
    fit_compute,
    fit_links,
    is_between_nodes,
    predicted_seconds,
    with_device,
    with_link,
)
from zsim.calibration.measurements import Measurements, TimedCollective
from zsim.calibration.nccl_tests import read_nccl_json, read_nccl_log
from zsim.calibration.profiler import read_trace
from zsim.hardware.devices import Link
from zsim.hardware.names import could_be, preset_named, presets_like
from zsim.hardware.presets import NODES
from zsim.io.errors import ScenarioError
from zsim.io.files import json_errors, read_text
from zsim.io.schema import parse
from zsim.io.units import MIB
from zsim.scenario.cluster import CALIBRATION_VERSION, ClusterSection, DeviceSection
from zsim.scenario.loading import Scenario
from zsim.simulation.run import simulate

_MOST_TRACE_BYTES = 512 * MIB
_HARDWARE_KEYS = ("device", "ranks_per_node", "intra_node", "inter_node", "fabric")


@dataclass(frozen=True)
class Calibration:
    """This is a fitted `cluster` section, and how well it agrees with the measurements."""

    cluster: dict[str, Any]
    residuals: list[dict[str, Any]]
    """Each timed collective has a row, with its measured, preset and fitted seconds."""
    step: dict[str, Any] | None
    """This has the measured and preset step times, and the calibrated job's 80% interval."""
    notes: list[str]

    def document(self) -> dict[str, Any]:
        """Return the content of the calibration file."""
        return {"version": CALIBRATION_VERSION, "cluster": self.cluster}

    def typical_error(self, column: str = "fitted") -> float | None:
        """Return the median relative error of collectives from 1 MiB, or of all if none is."""
        rows = [row for row in self.residuals if row["bytes"] >= MIB] or self.residuals
        return statistics.median(abs(r[column] / r["seconds"] - 1) for r in rows) if rows else None

    def figures(self) -> dict[str, Any]:
        """Return the calibration as data for JSON."""
        return asdict(self) | {"median_error": self.typical_error()}


def read_measurements(paths: Sequence[Path], ranks: int | None = None) -> Measurements:
    """Return the measurements in nccl-tests logs and profiler traces.

    A collective's time includes waiting for late ranks, so of equal calls the fastest counts.
    """
    merged = Measurements()
    for path in paths:
        text = read_text(path, _MOST_TRACE_BYTES)
        read = _read_json if text.lstrip()[:1] == "{" else read_nccl_log
        found = read(path, text, ranks)
        names = filter(None, (merged.device, found.device))
        if len({tuple(presets_like(name)) or name for name in names}) > 1:
            message = f"measured on {found.device}, and an earlier file on {merged.device}"
            raise ScenarioError(f"{message}; calibrate each by itself", file=str(path))
        merged.samples += found.samples
        merged.step_times += found.step_times
        merged.notes += found.notes
        merged.device = merged.device or found.device
        merged.ranks = merged.ranks or found.ranks
    slowest_first = sorted(merged.samples, key=lambda sample: -sample.seconds)
    fastest = {sample._replace(seconds=0): sample for sample in slowest_first}
    merged.samples = sorted(fastest.values(), key=lambda s: (s.ranks, s.op, s.bytes))
    return merged


def calibrate(
    measured: Measurements,
    scenario: Scenario | None = None,
    step_time: float | None = None,
    device: str | None = None,
    ranks_per_node: int | None = None,
) -> Calibration:
    """Fit the links to the timed collectives, and the device to the scenario's step time."""
    if step_time is not None and step_time <= 0:
        raise ScenarioError("must be above 0", "--step-time")
    if scenario and measured.step_times and not step_time:
        step_time = statistics.median(measured.step_times)
        ranks = scenario.settings.cluster.ranks
        traced = measured.ranks or max((s.span for s in measured.samples), default=ranks)
        if traced != ranks:
            raise ScenarioError(f"has {ranks} ranks and the traced job {traced}", "--scenario")
    _check_timed_job(scenario, step_time)
    if not measured.samples and not step_time:
        raise ScenarioError("give an nccl-tests log, a trace, or --scenario with --step-time")
    notes = list(measured.notes)
    samples = [
        s._replace(ranks_per_node=ranks_per_node or s.ranks_per_node) for s in measured.samples
    ]
    section = _starting_point(measured, samples, scenario, device, notes)
    before = after = parse(ClusterSection, section, "cluster").build()
    del section["ranks"]
    if not any(is_between_nodes(sample, before) for sample in samples) and not scenario:
        del section["ranks_per_node"]
    for name, link in fit_links(before, samples).items():
        section[name], after = _link_section(link), with_link(after, name, link)
    step = None
    if scenario and step_time:
        preset = simulate(scenario)
        linked = scenario.replace({f"cluster.{key}": value for key, value in section.items()})
        fitted = fit_compute(linked, step_time)
        section["device"] |= {name: float(f"{value:.5g}") for name, value in fitted.items()}
        calibrated = simulate(with_device(linked, fitted))
        step = {"measured": step_time, "preset": preset.step_time}
        step |= calibrated.step_time_range.figures()
        notes += fit_caveats(preset)
    if scenario and (keys := _overriding_keys(scenario, section)):
        notes.append(f"Remove {', '.join(keys)} from the scenario, or it wins over the fit.")
    residuals = [
        sample._asdict()
        | {"preset": predicted_seconds(before, sample), "fitted": predicted_seconds(after, sample)}
        for sample in samples
    ]
    return Calibration(section, residuals, step, notes)


def _check_timed_job(scenario: Scenario | None, step_time: float | None) -> None:
    if step_time and not scenario:
        raise ScenarioError("needs the --scenario that took this long", "--step-time")
    if step_time and scenario and scenario.settings.rl:
        message = "an RL step's time says little of the device; measure a plain training step"
        raise ScenarioError(message, "--step-time")


def _read_json(path: Path, text: str, ranks: int | None) -> Measurements:
    with json_errors(str(path)):
        content = json.loads(text, strict=False)
        is_nccl = "results" in content and "traceEvents" not in content
        return (read_nccl_json if is_nccl else read_trace)(path, content, ranks)


def _starting_point(
    measured: Measurements,
    samples: list[TimedCollective],
    scenario: Scenario | None,
    device: str | None,
    notes: list[str],
) -> dict[str, Any]:
    stated = scenario.cluster_data if scenario else {}
    kept = {key: value for key, value in stated.items() if key in _HARDWARE_KEYS}
    hardware = ClusterSection.model_validate({"ranks": 1} | kept)
    for name in ("intra_node", "inter_node"):
        if getattr(hardware, name).ideal:
            message = "measurements come from real links, so remove this key to calibrate"
            raise ScenarioError(message, f"cluster.{name}.ideal")
    own = hardware.device
    preset = device or _preset_of(measured.device, own.preset if scenario else None, notes)
    extra = kept["device"] if isinstance(kept.get("device"), dict) else {}
    chosen = parse(ClusterSection, {"ranks": 1, "device": preset or own.preset}).device.preset
    if scenario and chosen != own.preset:
        raise ScenarioError(f"is {chosen}, but the scenario runs on {own.preset}", "--device")
    per_node = kept.get("ranks_per_node") or NODES[chosen].ranks
    spanning = (s.ranks_per_node for s in samples if s.ranks_per_node and s.span > s.ranks_per_node)
    per_node = next(spanning, per_node)
    if not all(sample.ranks_per_node for sample in samples):
        notes.append(f"Nodes are taken to have {per_node} ranks; --ranks-per-node says otherwise.")
    size = {"ranks": per_node, "ranks_per_node": per_node}
    return kept | {"device": extra | {"preset": chosen}} | size


def _preset_of(named: str | None, in_scenario: str | None, notes: list[str]) -> str | None:
    if not named:
        if not in_scenario:
            assumed = DeviceSection().preset
            notes.append(f"The files name no device, so {assumed} is assumed; give --device.")
        return in_scenario
    if not in_scenario:
        try:
            return preset_named(named)
        except ValueError:
            message = f"the files were measured on {named}, and that names no single preset"
            raise ScenarioError(f"{message}; give --device, then state its own memory") from None
    if not presets_like(named):
        notes.append(f"No preset is a {named}; check that {in_scenario} has its memory and rates.")
    elif not could_be(named, in_scenario):
        message = f"runs on {in_scenario}, and the files were measured on {named}"
        raise ScenarioError(message, "--scenario")
    return in_scenario


def _overriding_keys(scenario: Scenario, section: dict[str, Any]) -> list[str]:
    """Return the scenario's keys that would win over what was fitted."""
    stated = scenario.data["cluster"]
    return [
        f"cluster.{name}.{key}"
        for name in ("device", "intra_node", "inter_node")
        if isinstance(stated.get(name), Mapping)
        for key, value in stated[name].items()
        if key != "preset" and section[name].get(key) != value
    ]


def _link_section(link: Link) -> dict[str, Any]:
    """Return all of a link's constants, so that a refitted preset does not change the file."""
    constants = {name: value for name, value in asdict(link).items() if name != "ideal"}
    return {name: float(f"{value:.4g}") for name, value in constants.items()} | {
        "bandwidth": f"{link.bandwidth / 1e9:.5g} GB/s",
        "latency": f"{link.latency * 1e6:.4g} us",
        "start_seconds": f"{link.start_seconds * 1e6:.4g} us",
        "fence_seconds": f"{link.fence_seconds * 1e6:.4g} us",
        "half_rate_bytes": round(link.half_rate_bytes),
        "peers": link.peers,
    }
