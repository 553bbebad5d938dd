"""A bare number that is valid but implausible is a gap, which names the unit probably meant."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from zsim.gaps import Gap
from zsim.io.units import parse_number
from zsim.scenario.loading import value_at


class _Usual(NamedTuple):
    """This is a key's plausible range as a bare number of `base`, and its `likely` suffix."""

    base: str
    likely: str
    least: float = 0
    most: float = float("inf")

    @property
    def memory(self) -> str:
        """Return what the job may need, against its figure, if the unit was forgotten."""
        return "either" if self.base == "bytes" else "same"


_MEMORY = _Usual("bytes", " GiB", least=10_000)
_FLOPS = _Usual("FLOP/s", "e12", least=1e6)
_HOP = _Usual("seconds", " us", most=0.1)
_USUAL = {
    **{f"cluster.device.{key}": _MEMORY for key in ("memory", "reserve")},
    **{f"cluster.device.{key}": _FLOPS for key in ("peak_flops", "fp32_flops", "fp8_flops")},
    **{f"cluster.device.{key}": _HOP for key in ("launch_seconds", "dispatch_seconds")},
    **{
        f"cluster.{link}.{key}": _HOP
        for link in ("intra_node", "inter_node")
        for key in ("latency", "start_seconds", "fence_seconds")
    },
    **{f"cluster.{key}": _MEMORY for key in ("host_memory", "host_reserve")},
    "training.activation_memory": _MEMORY._replace(least=200),
    "checkpoint.timeout": _Usual("seconds", " min", least=31),
    "checkpoint.interval": _Usual("seconds", " min", least=61),
    "checkpoint.time_between_failures": _Usual("seconds", " h", least=600),
}
_GENERIC_ONLY = {"sharding.options.bucket_size": _Usual("bytes", " MiB", least=1001)}


def forgotten_units(data: Mapping[str, Any], framework: str) -> Iterator[Gap]:
    """Yield a gap for each number that seems to lack its unit. Zero needs none."""
    for key, usual in (_USUAL | (_GENERIC_ONLY if framework == "generic" else {})).items():
        try:
            number = parse_number(value_at(data, key))
        except ValueError:
            continue  # It is absent, or has a unit.
        if number and not usual.least <= number < usual.most:
            meant = f"{number:g}{usual.likely}"
            yield Gap(
                key=key,
                reason=f"it is {number:g} {usual.base}; did you mean {meant}?",
                memory=usual.memory,
                settle="Write it with its unit.",
                extremes=({key: meant},) if usual.memory == "either" else (),
            )
