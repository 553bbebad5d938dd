"""What the tests of LLaMA-Factory and axolotl share."""

from functools import reduce

import zsim
from zsim.jobfiles.launch.settings import launch_settings
from zsim.scenario.document import parse_document

MODEL = "Qwen/Qwen2.5-0.5B-Instruct"
AFTER_TRAINING = ("save", "resume", "export")


def values(scenario, keys):
    """The values of these dotted keys, with None for those that are not set."""

    def step(data, name):
        return data.get(name) if isinstance(data, dict) else None

    return {key: reduce(step, key.split("."), scenario.data) for key in keys}


def gaps(scenario):
    """The direction of each gap by its key, without those about the samples' lengths."""
    found = {gap["key"]: gap["memory"] for gap in scenario.data.get("gaps", ())}
    return {key: way for key, way in found.items() if key not in ("sequence_len", "cutoff_len")}


def peak(scenario):
    rows = zsim.simulate(scenario).memory.query("rank == 0 and space == 'device'")
    return rows[~rows.phase.isin(AFTER_TRAINING)].groupby("phase").bytes.sum().max()


def written(scenario, changes):
    """The keys of the job file that launches the changed scenario."""
    launch = launch_settings(scenario.replace(changes))
    assert (None, None) not in launch.differences.values(), launch.notes
    return parse_document(launch.files["job.yaml"], "job.yaml")[0]
