"""What a fine-tuning option means under the job's framework, where that is not plain."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Literal

from zsim.gaps import Gap
from zsim.io.errors import counted
from zsim.io.units import format_bytes, format_seconds
from zsim.job.job import Job
from zsim.job.layout import Layout
from zsim.job.moments import is_factored, moment_of
from zsim.model.precision import INT8, NF4, NF4_DOUBLE

Feature = Literal["nf4", "int8", "adamw-8bit", "adafactor", "a paged optimizer"]
Caveats = Mapping[Feature, str]


def notes_for(job: Job, caveats: Caveats, lacks: Collection[Feature]) -> list[str]:
    """Return a note for each feature of the job that its framework lacks or has a caveat on."""
    name = job.settings.sharding.framework
    notes = {f: f"{name} does not offer {f} by itself; it is simulated as stated." for f in lacks}
    notes |= caveats
    return [notes[feature] for feature in features_of(job) if feature in notes]


def remark_on_moments(layouts: Sequence[Layout]) -> None:
    """Remark on one stage's moments, where Adafactor cannot factor them or they are paged."""
    job = layouts[0].job
    flattened = [
        tensor
        for layout in layouts
        for group in layout.job.groups
        if group.rule.storage == "factors"
        for tensor in group.trainable
        if len(tensor.shape) > 1 and not is_factored(layout, tensor)
    ]
    if flattened:
        job.remarks.warnings.append(
            f"Adafactor is given flat pieces of {counted(len(flattened), 'tensor')}, so it factors "
            "none of them: it keeps 4 bytes per element, and trains differently."
        )
    if job.settings.optimizer.paged and (paged := sum(map(_paged_bytes, layouts))):
        both_ways = format_seconds(2 * paged / job.cluster.device.pcie_bandwidth)
        job.remarks.gaps.append(
            Gap(
                key="optimizer.paged",
                reason=f"{format_bytes(paged)} of moments per rank are paged, and counted on the "
                "host, but the step time assumes room for them on the device",
                memory="same",
                settle=f"Without that room, add {both_ways} or more.",
            )
        )


def features_of(job: Job) -> Iterator[Feature]:
    """Yield the fine-tuning features that the job uses."""
    dtypes, rules = {t.dtype for t in job.model.frozen}, {g.optimizer for g in job.groups}
    used: dict[Feature, bool] = {
        "nf4": not dtypes.isdisjoint((NF4, NF4_DOUBLE)),
        "int8": INT8 in dtypes,
        "adamw-8bit": "adamw-8bit" in rules,
        "adafactor": "adafactor" in rules,
        "a paged optimizer": job.settings.optimizer.paged,
    }
    return (feature for feature, is_used in used.items() if is_used)


def _paged_bytes(layout: Layout) -> int:
    groups = (group for group in layout.job.groups if group.paged)
    return sum(int(moment_of(layout, g).paged.max()) * len(g.rule.moments) for g in groups)
