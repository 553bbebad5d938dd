"""Reads the JSON file that nccl-tests writes under `-J`."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel

from zsim.calibration.nccl_run import Member, Row, Run, measurements_of
from zsim.calibration.samples import Measurements
from zsim.files import naming
from zsim.schema import Index, NonNegative, parse


class _Timing(BaseModel):
    time: NonNegative
    """In microseconds."""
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
    device: Index = 0
    device_info: str | None = None


class _Config(BaseModel):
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
            {d.rank: Member(d.hostname, d.device, d.group) for d in devices},
            rows=[_row(result) for result in report.results if result.size],
        )
        return measurements_of([run], path, ranks, devices[0].device_info if devices else None)


def _row(result: _Result) -> Row:
    timing, reduces = result.out_of_place, result.redop.strip() not in ("", "none")
    return Row(
        result.size, reduces, result.root >= 0, timing.time * 1e-6, timing.alg_bw, timing.bus_bw
    )
