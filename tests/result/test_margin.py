"""The allocator's margin, against the least capacities at which recorded jobs survived."""

import json
from functools import cache
from pathlib import Path

import pytest

import zsim
from zsim.simulation.run import simulate

JOBS = {
    job["id"]: job
    for job in json.loads((Path(__file__).parents[1] / "data/allocator.json").read_text())
}


def outcome_of(name, **device):
    overrides = {f"cluster.device.{key}": value for key, value in device.items()}
    return simulate(zsim.load(JOBS[name]["scenario"], overrides))


@cache
def fit_of(name, allocator):
    return outcome_of(name, allocator=allocator).verdict.device


@pytest.mark.parametrize(
    ("allocator", "held", "most"), [("default", 15, 1.26), ("expandable", 17, 1.1)]
)
def test_the_margin_holds_and_is_not_lavish(allocator, held, most):
    fits = {name: fit_of(name, allocator) for name in JOBS}
    ratios = [
        (f.point.bytes + f.margin) / JOBS[name]["safe"][allocator] for name, f in fits.items()
    ]
    assert sum(ratio >= 1 for ratio in ratios) >= held
    assert 0.985 < min(ratios) < max(ratios) < most


@pytest.mark.parametrize("name", ["1b-full", "8b-fsdp8-recompute", "qwen1.5b-accumulate"])
def test_the_largest_tensor_is_the_recorded_one(name):
    default, expandable = (fit_of(name, kind).margin for kind in ("default", "expandable"))
    assert default - expandable == pytest.approx(JOBS[name]["largest_tensor"], rel=0.001)


def test_a_stated_share_replaces_the_whole_margin():
    fit = outcome_of("1b-full", fragmentation=0.02).verdict.device
    assert fit.margin == round(0.02 * fit.point.bytes)


@pytest.mark.parametrize(("room", "is_enough"), [(1.08, True), (1.01, False)])
def test_a_tight_job_is_first_offered_expandable_segments(room, is_enough):
    memory = round(fit_of("1b-full", "default").point.bytes * room)
    device = {"cluster.device.memory": memory, "cluster.device.reserve": 0}
    result = zsim.simulate(zsim.load(JOBS["1b-full"]["scenario"], device))
    remedy = result.to_dict()["remedy"]
    assert (result.verdict, remedy["verdict"]) == ("tight", "fits")
    assert (remedy["change"] == {"cluster.device.allocator": "expandable"}) == is_enough
