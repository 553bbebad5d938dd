"""A save in which every rank writes its own share."""

from zsim.frameworks.schedule import Schedule
from zsim.model.tensors import elements_of
from zsim.program.operations import Category


def save_shards(schedule: Schedule) -> None:
    out, layout, job = schedule.out, schedule.layout, schedule.job
    weights = elements_of(job.model.tensors) * job.precision.parameter_bytes // job.cluster.ranks
    size = (layout.master_bytes() + layout.moment_bytes()) // layout.replica_group.size + weights
    out.wait(out.collective("save plan", "all_gather", 8, schedule.world))
    held = out.allocate("host copies", Category.CHECKPOINT, size, "host")
    out.copy("copy to host", size, "pcie")
    out.copy("write", size, "storage", releases=(held,))
