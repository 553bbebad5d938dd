"""Studies of one job other than its run: the update's proof, checkpoints, maps and calibration.

Each imports its own work, so that none waits for another's libraries.
"""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from zsim.analysis.partitions import USUAL_STRATEGIES, Candidate, job_candidates
from zsim.io.errors import ScenarioError
from zsim.io.output_files import save_file
from zsim.io.progress import working
from zsim.io.schema import Seconds, parse_value
from zsim.job.layout import Layout
from zsim.jobfiles.opening import load
from zsim.partition.explicit import map_text
from zsim.scenario.loading import Scenario, ScenarioLike
from zsim.simulation.run import layouts_of, simulate

if TYPE_CHECKING:
    from zsim.analysis.checkpoints import CheckpointStudy
    from zsim.analysis.diagnosis.crash import Crash
    from zsim.analysis.diagnosis.step_time import MeasuredStep
    from zsim.calibration.fit import Calibration
    from zsim.verification.proof import Proof


def verify(scenario: ScenarioLike, inject: str | None = None) -> dict[str, Any]:
    """Check the sharded update against the unsharded one. The answer is under `passed`."""
    return prove_update(scenario, inject).figures()


@working("verifying")
def prove_update(scenario: ScenarioLike, inject: str | None) -> "Proof":
    """Return the proof whose figures `verify` gives."""
    from zsim.verification.proof import prove

    return prove(load(scenario), inject)


def checkpoint(
    scenario: ScenarioLike,
    resume_on: int | None = None,
    partition: Any = None,
    parallel: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Simulate a save and a resume, on other ranks, partition or keys of `parallel` if asked."""
    return save_and_resume(scenario, resume_on, partition, parallel).figures()


@working("simulating")
def save_and_resume(
    scenario: ScenarioLike,
    resume_on: int | None,
    partition: Any,
    parallel: Mapping[str, Any] | None,
) -> "CheckpointStudy":
    """Return the study whose figures `checkpoint` gives."""
    from zsim.analysis.checkpoints import study_checkpoint

    return study_checkpoint(load(scenario), resume_on, partition, parallel)


def diagnose(
    scenario: ScenarioLike,
    log: str | PathLike[str] | None = None,
    step_time: float | str | None = None,
) -> dict[str, Any]:
    """Explain the out-of-memory error in the file `log`, or a measured `step_time`."""
    return diagnosis_of(scenario, log, step_time).figures()


@working("diagnosing")
def diagnosis_of(
    scenario: ScenarioLike, log: str | PathLike[str] | None, step_time: float | str | None
) -> "Crash | MeasuredStep":
    """Return the diagnosis whose figures `diagnose` gives."""
    from zsim.analysis.diagnosis.crash import Crash
    from zsim.analysis.diagnosis.log import read_log
    from zsim.analysis.diagnosis.step_time import MeasuredStep

    if (log is None) == (step_time is None):
        raise ScenarioError("give either a crash's --log or a measured --step-time")
    if log is not None:
        found = read_log(Path(log))
        return Crash(simulate(load(scenario)), found)
    if not (seconds := parse_value(Seconds, step_time, "--step-time")):
        raise ScenarioError("a step takes more than 0 s", "--step-time")
    return MeasuredStep(simulate(load(scenario)), seconds)


class PartitionStudy(NamedTuple):
    """A job's ownership maps, beside those of other strategies."""

    layouts: Sequence[Layout]
    candidates: list[Candidate]

    def figures(self) -> dict[str, Any]:
        """Return what `zsim partition --json` prints."""
        return {"partitions": [candidate.row() for candidate in self.candidates]}

    def export(self, path: Path, force: bool) -> list[Path]:
        """Write the job's own maps to a file that a scenario can name, and return its path."""
        save_file(path, map_text([layout.ownership for layout in self.layouts]), force)
        return [path]


@working("partitioning")
def study_partitions(scenario: Scenario, strategies: Sequence[Any] | None) -> PartitionStudy:
    """Lay the job out under these strategies, or the usual ones, without simulating it."""
    layouts = layouts_of(scenario)
    return PartitionStudy(layouts, job_candidates(layouts, strategies or USUAL_STRATEGIES))


@working("fitting")
def fit_measurements(
    files: Sequence[Path],
    scenario: Scenario | None,
    step_time: float | None,
    device: str | None,
    ranks: int | None,
    ranks_per_node: int | None,
) -> "Calibration":
    """Fit the links to logs and traces, and compute to the scenario's measured step time."""
    from zsim.calibration import fit

    measurements = fit.read_measurements(files, ranks)
    return fit.calibrate(measurements, scenario, step_time, device, ranks_per_node)
