"""An async save in the plots and tables: a short stall, and then steps beside the write."""

import numpy as np
import pytest
from support import scenario

import zsim
from zsim.io.units import format_seconds
from zsim.report.charts.catalogue import PLOTS
from zsim.report.charts.chart import StackedArea
from zsim.simulation.run import simulate

MODEL = {"layers": 4, "hidden": 256, "heads": 4, "vocab": 1024}


def job(rate="1 MB/s", steps=3, **sections):
    return scenario(
        MODEL,
        4,
        {"storage": {"bandwidth": rate}},
        sharding="fsdp",
        training={"steps": steps, "accumulation": 2},
        checkpoint={"mode": "async", "resume": "host"},
        **sections,
    )


def drawn(data, plot, category):
    """The chart, and by the name of each stretch, the layer's heights in the middle half of it."""
    (chart,) = PLOTS[plot](simulate(zsim.load(data)))
    (layer,) = (m for m in chart.marks if isinstance(m, StackedArea) and m.name == category)
    places, labels = zip(*chart.x.ticks, strict=True)
    reach = np.diff(places).min() / 4
    return chart, {
        label.split("\n")[0]: np.asarray(layer.heights)[abs(np.asarray(layer.x) - place) < reach]
        for place, label in zip(places, labels, strict=True)
    }


@pytest.mark.parametrize("parallel", [{}, {"pipeline": 2}])
def test_the_steps_behind_the_write_are_drawn_with_their_activations(parallel):
    data = job(parallel=parallel)
    chart, heights = drawn(data, "memory", "activation")
    steps = [f"step {number}" for number in range(1, 6)]
    assert list(heights) == ["start-up", *steps[:3], "save", *steps[3:], "resume"]
    for step in steps[3:]:
        assert heights[step].mean() == pytest.approx(heights["step 3"].mean(), rel=0.1)
    assert heights["step 3"].mean() > 0 == heights["save"].max()
    assert [row[0] for row in chart.table.rows].count("save") == 1


def test_the_save_is_as_long_as_its_stall_and_the_staged_copy_stays_through_the_steps():
    result = zsim.simulate(job())
    state = 12 * result.parameters.elements.sum()
    chart, heights = drawn(job(), "host-memory", "checkpoint")
    stall = result.to_dict(advice=False)["save_time"]
    assert stall == pytest.approx(state / 4 / 1.6e9, rel=0.05)
    assert f"save\n{format_seconds(stall)}" in [label for _, label in chart.x.ticks]
    for part in ("save", "step 4", "step 5"):
        assert heights[part] == pytest.approx(state / 2**20)
    assert not heights["step 3"].any()
    assert f"staged copy of {state / 2**20:.2f} MiB" in chart.subtitle
    assert format_seconds(state / 1e6) in chart.subtitle


def test_many_steps_share_a_stretch_only_before_the_save():
    _, heights = drawn(job(steps=8), "memory", "activation")
    assert list(heights)[3:] == ["steps 3-7", "step 8", "save", "step 9", "step 10", "resume"]


def test_the_timeline_shows_no_wait_for_the_write_and_the_resume_follows_it():
    spans = zsim.simulate(job()).timeline_of(0)
    write, read = (spans[spans.name == name].iloc[0] for name in ("write", "read"))
    assert write.exposed == 0
    assert spans[spans.step == 5].query("phase == 'update'").end.max() < write.end <= read.start
    assert read.exposed == pytest.approx(read.end - read.start)


def test_the_staged_copy_counts_in_the_steps_but_not_in_the_resume():
    state = 12 * zsim.simulate(job()).parameters.elements.sum()
    host = {row["phase"]: row["host"]["peak_bytes"] for row in zsim.checkpoint(job())["phases"]}
    assert host["training"] == host["save"] == state > host["resume"]
