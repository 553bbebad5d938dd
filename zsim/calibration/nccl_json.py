"""Reads the JSON file that nccl-tests writes under `-J`."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field

from zsim.calibration.nccl_run import Member, Row, Run, measurements_of
from zsim.calibration.samples import Measurements
from zsim.io.files import naming
from zsim.io.schema import Count, Index, NonNegative, parse

_MOST_PER_PROCESS = 128


class _Timing(BaseModel):
    alg_bw: NonNegative
    bus_bw: NonNegative


class _Result(BaseModel):
    size: Index
    redop: str = "none"
    root: int = -1
    out_of_place: _Timing


class _Device(BaseModel):
    rank: Index
    group: int = 0
    hostname: str
    pid: int | None = None
    device: Index = 0
    device_info: str | None = None


class _Config(BaseModel):
    nthreads: Annotated[Count, Field(le=_MOST_PER_PROCESS)] = 1
    ngpus: Annotated[Count, Field(le=_MOST_PER_PROCESS)] = 1
    devices: list[_Device] = []


class _Report(BaseModel):
    args: list[str] = []
    config: _Config = _Config()
    results: list[_Result]


def read_nccl_json(path: Path, content: Any, ranks: int | None) -> Measurements:
    with naming(path):
        report = parse(_Report, content)
        devices = report.config.devices
        run = Run(
            Path(report.args[0]).name if report.args else "",
            _members(report.config),
            rows=[_row(result) for result in report.results if result.out_of_place.alg_bw],
        )
        return measurements_of([run], path, ranks, devices[0].device_info if devices else None)


def _members(config: _Config) -> dict[int, Member]:
    """Return the members by rank. The report lists only the first device of each process."""
    devices = sorted(config.devices, key=lambda device: device.rank)
    each = config.nthreads * config.ngpus
    if each == 1 or len({(d.hostname, d.pid) for d in devices}) < len(devices):
        return {d.rank: Member(d.hostname, d.device, d.group) for d in devices}
    members = (Member(d.hostname, d.device + i, d.group) for d in devices for i in range(each))
    return dict(enumerate(members))


def _row(result: _Result) -> Row:
    """Return a row timed by its rate, since under `-C 1` the report holds only the CPU's time."""
    timing, reduces = result.out_of_place, result.redop.strip() not in ("", "none")
    seconds = result.size / timing.alg_bw / 1e9
    return Row(result.size, reduces, result.root >= 0, seconds, timing.alg_bw, timing.bus_bw)
