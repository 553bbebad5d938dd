"""What the charts say, checked on their descriptions, and that both renderers draw just that."""

import json

import numpy as np
import pytest
from matplotlib.collections import PathCollection
from matplotlib.colors import to_hex
from support import inventory, scenario

import zsim
from zsim.analysis.sweep import Runner, grid
from zsim.io.units import format_seconds
from zsim.report.charts import spans
from zsim.report.charts.catalogue import PLOTS
from zsim.report.charts.chart import Boxes, Labels
from zsim.report.charts.comparison import runs_charts
from zsim.report.charts.owners import owners_side_by_side
from zsim.report.comparison import ranked_runs
from zsim.report.excerpt import excerpt_of
from zsim.report.images import draw
from zsim.report.page.figures import figure_of
from zsim.simulation.run import simulate

MILLION = 10**6


def outcome_of(*arguments, **sections):
    return simulate(zsim.load(scenario(*arguments, **sections)))


def chart_of(name, outcome):
    return PLOTS[name](outcome)[0]


def boxes(chart, name):
    """Left, right and the middle height of each box of that name."""
    own = [m.edges() for m in chart.marks if isinstance(m, Boxes) and m.name == name]
    left, right, low, high = np.concatenate(own, axis=1)
    return left, right, (low + high) / 2


def seconds_in(chart, name, outcome):
    left, right, _ = boxes(chart, name)
    return (right - left).sum() / chart.x.limits[1] * outcome.step_time


@pytest.mark.parametrize("kind", PLOTS)
def test_both_renderers_draw_the_same_boxes_on_the_same_axes(kind):
    data = {"lengths": {"median": 20}} if kind in ("lengths", "epoch") else None
    outcome = outcome_of(cluster={"stragglers": {1: 2}}, sharding="torch-zero", data=data)
    chart = chart_of(kind, outcome)
    axes, figure = draw(chart), figure_of(chart, dark=False)
    limits = np.log10(axes.get_xlim()) if chart.x.log else axes.get_xlim()
    assert limits == pytest.approx(figure["layout"]["xaxis"]["range"])
    assert axes.get_ylim() == pytest.approx(figure["layout"]["yaxis"]["range"])
    shapes = [each for each in axes.collections if isinstance(each, PathCollection)]
    bars = [trace for trace in figure["data"] if trace.get("type") == "bar" and "text" not in trace]
    assert len(shapes) == len(bars) > 0
    for shape, bar in zip(shapes, bars, strict=True):
        corners = shape.get_paths()[0].vertices.reshape(-1, 5, 2)
        assert corners[:, 0, 0] == pytest.approx(bar["base"], rel=1e-6)
        assert corners[:, 1, 0] - corners[:, 0, 0] == pytest.approx(bar["x"], rel=1e-6)
        assert corners[:, :4, 1].mean(axis=1) == pytest.approx(bar["y"], rel=1e-6)
        colour = shape.get_edgecolor() if shape.get_hatch() else shape.get_facecolor()
        assert bar["marker"]["color"].lower().startswith(to_hex(colour[0]))


def test_each_operation_has_a_colour_and_each_communicator_a_lane():
    chart = chart_of(
        "timeline", outcome_of(ranks=8, sharding={"framework": "fsdp", "shard_group": 4})
    )
    operations = ("all_gather", "reduce_scatter", "all_reduce")
    assert len({mark.colour for mark in chart.marks if mark.name in operations}) == 3
    lanes = dict(chart.y.ticks)
    sizes = [{lanes[round(y, 6)].split("x")[-1] for y in boxes(chart, op)[2]} for op in operations]
    assert sizes == [{"4"}, {"4"}, {"2"}]


def test_without_overlap_every_transfer_is_marked_exposed_and_critical():
    outcome = outcome_of(sharding={"stage": 0, "options": {"overlap": False}})
    chart = chart_of("timeline", outcome)
    moving = seconds_in(chart, "all_reduce", outcome)
    assert seconds_in(chart, spans.STALLED, outcome) == pytest.approx(moving)
    assert seconds_in(chart, "critical path", outcome) == pytest.approx(outcome.step_time)


def test_merging_a_crowded_chart_keeps_each_operation_s_time(monkeypatch):
    outcome = outcome_of("gpt2", sharding={"framework": "deepspeed", "stage": 3})
    whole = chart_of("timeline", outcome)
    monkeypatch.setattr(spans, "_MOST_BOXES", 10)
    merged = chart_of("timeline", outcome)
    assert len(boxes(merged, "all_gather")[0]) < len(boxes(whole, "all_gather")[0])
    for name in ("all_gather", "backward"):
        assert seconds_in(merged, name, outcome) == pytest.approx(seconds_in(whole, name, outcome))


def test_the_slowest_rank_comes_first_and_no_rank_is_dropped_in_silence():
    stragglers = {rank: 1 + rank / 20 for rank in range(2, 22)}
    job = scenario("gpt2", 32, {"stragglers": stragglers}, sharding="ddp")
    chart = chart_of("timeline", outcome := simulate(zsim.load(job)))
    assert chart.headings[0].text == "rank 21: straggler, 2.05 x as slow"
    assert [heading.strong for heading in chart.headings] == [True] * 7 + [False]
    assert chart.headings[-1].text == "ranks 0-1, 22-31"
    assert "Not shown: 13 of the ranks (2-14)" in chart.subtitle
    assert "The other 31 ranks wait for rank 21" in chart.subtitle
    assert "Not shown: 5 of the ranks (2-6)" in excerpt_of(outcome).remark


def test_the_pipeline_plot_marks_each_ranks_second_chunk():
    parallel = {"pipeline": 2, "schedule": "zero-bubble-v"}
    job = scenario("gpt2", 2, parallel=parallel, training={"accumulation": 4})
    chart = chart_of("pipeline", simulate(zsim.load(job)))
    (second,) = (mark for mark in chart.marks if "second chunk" in mark.name)
    passes = zsim.simulate(job).passes
    assert len(second.left) == len(passes) // 2
    assert "zero-bubble-v" in chart.subtitle


def test_owners_broadcast_their_own_tensors_and_the_others_wait_for_the_largest():
    model = inventory(MILLION, 9 * MILLION, 2 * MILLION)
    greedy, sliced = owners_side_by_side(
        [(name, outcome_of(model, 3, sharding={"partition": name})) for name in ("greedy", "slice")]
    )
    assert greedy.x.limits == sliced.x.limits
    assert [row[4] for row in greedy.table.rows] == ["17.17 MiB", "3.81 MiB", "1.91 MiB"]  # bf16
    assert sorted(boxes(greedy, "broadcast")[2]) == pytest.approx([0, 1, 2])
    assert set(boxes(greedy, spans.WAITING)[2].round()) == {1, 2}
    assert "for rank 0" in {t for m in greedy.marks if isinstance(m, Labels) for t in m.texts}
    assert set(boxes(sliced, "all_gather")[2].round()) == {0, 1, 2}


def test_the_trace_says_what_moves_and_whose_it_is(tmp_path):
    zsim.simulate(scenario(inventory(MILLION, 9 * MILLION), 2, sharding="torch-zero")).write(
        tmp_path
    )
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    steady = [e for e in events if e["ph"] == "X" and e["args"]["phase"] == "update"]
    sent = {
        (e["args"]["tensors"], e["args"]["root"], e["args"]["group_size"], e["args"]["bytes"])
        for e in steady
        if e["name"] == "broadcast"
    }
    width = min(size for *_, size in sent) // MILLION
    assert sent == {("p0.weight", 1, 2, width * MILLION), ("p1.weight", 0, 2, 9 * width * MILLION)}
    assert {e["name"] for e in steady if e["cat"] == "wait"} == {"wait for rank 0"}


def test_the_memory_chart_points_at_the_step_that_its_title_names():
    chart = chart_of(
        "memory",
        outcome_of("gpt2", 4, {"device": {"memory": "6 GiB", "reserve": "2 GiB"}}, sharding="ddp"),
    )
    (note,) = chart.notes
    _, under = min(chart.x.ticks, key=lambda tick: abs(tick[0] - note.x))
    assert chart.title.endswith(under.split("\n")[0])
    names = [mark.name for mark in chart.legend]
    assert {"in forward", "in backward", "in update", "reserve 2.00 GiB"} <= set(names)


def test_runs_are_charted_by_speed_and_a_miss_looks_different():
    job = zsim.load(scenario("gpt2", 4, {"device": {"memory": "16 GiB"}}, sharding="ddp"))
    runs = Runner(1).run(grid([job], {"training.micro_batch": [64, 1, 2]}))
    speed = runs_charts(ranked_runs(runs))[0]
    assert [heading.text.split()[-1] for heading in speed.headings] == ["2", "1", "64"]
    assert [mark.hatched for mark in speed.marks] == [False, False, True]
    assert "tokens/s (does not fit)" in speed.headings[-1].text


def test_the_pipeline_chart_is_one_forward_one_backward():
    job = outcome_of("gpt2", 2, parallel={"pipeline": 2}, training={"accumulation": 3})
    chart = chart_of("pipeline", job)
    passes = sorted(
        (round(row), left, name[0])
        for name in ("forward", "backward")
        for left, _, row in zip(*boxes(chart, name), strict=True)
    )
    assert "".join(letter for *_, letter in passes) == "ffbfbb" + "fbfbfb"
    assert [h.text for h in chart_of("timeline", job).headings] == [
        "stage 0: rank 0",
        "stage 1: rank 1",
    ]


def test_the_operator_charts_lose_no_time_and_no_bytes():
    job = scenario("llama-3-8b", 8)
    operators = zsim.simulate(job).operators
    time, saved = PLOTS["operators"](simulate(zsim.load(job)))
    assert len(time.headings) < len(operators)
    assert time.x.title == "time (ms)" and saved.x.title == "GiB"
    for chart, name, total in (
        (time, "backward", operators.backward_seconds.sum() * 1e3),
        (saved, "saved for backward", operators.saved_bytes.sum() / 2**30),
    ):
        left, right, _ = boxes(chart, name)
        assert (right - left).sum() == pytest.approx(total)


def test_the_owners_plot_does_not_count_the_bubble_as_the_update():
    """The last stage is ready first, and waits for the first stage's gradient norm."""
    job = scenario("gpt2", 4, parallel={"pipeline": 4}, optimizer={"clip_norm": 1.0})
    job["training"] = {"accumulation": 4, "micro_batch": 16}
    outcome, result = simulate(zsim.load(job)), zsim.simulate(job)
    update = result.timeline.query("step == step.max() and phase == 'update'")
    seconds = (update.end - update.start).groupby([update.kind == "wait", update["rank"]]).sum()
    assert seconds[True].max() > 2 * seconds[False].max()
    chart = chart_of("owners", outcome)
    assert format_seconds(seconds[False].max()) in chart.title
