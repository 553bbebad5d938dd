"""Reliefs save memory at a price, so a plan gets one only where it does not fit without."""

from collections.abc import Iterator

from zsim.analysis.fix_candidates import other_ways
from zsim.frameworks.framework import Relief
from zsim.job.job import Job
from zsim.scenario.cluster import ALLOCATOR

EXPANDABLE = Relief("expandable segments", ((ALLOCATOR, "expandable"),))


def phase_reliefs(job: Job, phase: str) -> Iterator[Relief]:
    """Yield the leanest ways through a phase outside the steps."""
    changes = [item for change in other_ways(job, phase) for item in change.items()]
    if phase == "save" and job.settings.checkpoint.gather_on_save:
        changes.append(("checkpoint.gather_on_save", False))
    if phase == "evaluation" and job.evaluation.keeps_logits:
        changes.append(("evaluation.keeps_logits", False))
    if phase == "evaluation" and job.evaluation.micro_batch > 1:
        changes.append(("evaluation.micro_batch", 1))
    return (Relief(f"{key} {str(value).lower()}", ((key, value),)) for key, value in changes)
