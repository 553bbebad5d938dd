"""Every plot in a paper's column: no text is cut off, and none covers another."""

from functools import cache
from itertools import combinations

import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.text import Text
from support import scenario

import zsim

COLUMN = 3.3


@cache
def owners():
    cluster = {"stragglers": {1: 1.5}, "device": {"memory": "12 GiB"}}
    return zsim.simulate(scenario("gpt2", 32, cluster, sharding="torch-zero"))


@cache
def pipeline():
    parallel = {"pipeline": 4, "tensor": 2, "schedule": "zero-bubble-v"}
    sections = {"training": {"accumulation": 8}, "checkpoint": {"mode": "async"}}
    return zsim.simulate(scenario("gpt2", 2048, parallel=parallel, **sections))


@cache
def varying():
    data = {"lengths": {"median": 60, "p90": 300}}
    return zsim.simulate(scenario("gpt2", 8, training={"micro_batch": 4}, data=data))


@cache
def runs():
    vary = {
        "sharding.partition": ["greedy", "round-robin", "slice"],
        "cluster.ranks": [16, 32, 64],
        "cluster.inter_node.bandwidth": ["25 Gbit/s", "400 Gbit/s"],
    }
    return zsim.compare(scenario("gpt2", sharding={"stage": 1}), vary=vary, jobs=1)


PLOTS = {
    f"{name}-{job.__name__}": lambda ax, job=job, name=name: getattr(job(), name)(ax)
    for name in dir(zsim.Result)
    if name.startswith("plot_")
    for job in ((varying,) if name in ("plot_lengths", "plot_epoch") else (owners, pipeline))
} | {
    "host": lambda ax: pipeline().plot_memory(ax, host=True),
    "update": lambda ax: owners().plot_balance(ax, update=True),
    "time-curves": lambda ax: zsim.plot_curves(runs(), "step_time", ax=ax),
    "peak-curves": lambda ax: zsim.plot_curves(runs(), "checkpoint_peak_bytes", "bandwidth", ax),
}
AXES = {
    "constrained": lambda: Figure((COLUMN, 2.5), layout="constrained").add_subplot(),
    "plain": lambda: Figure((COLUMN, 2.5), dpi=200).add_subplot(),
    "one-of-two": lambda: Figure((2 * COLUMN, 7), layout="constrained").subplots(1, 2)[1],
}


def faults(figure, monkeypatch):
    """The texts that were really drawn, and leave the figure or meet another."""
    drawn, draw = {}, Text.draw

    def record(text, renderer):
        draw(text, renderer)
        if text.get_visible() and text.get_text().strip():
            drawn[text] = Text.get_window_extent(text, renderer).padded(-0.5)

    monkeypatch.setattr(Text, "draw", record)
    FigureCanvasAgg(figure).draw()
    assert len(drawn) > 5
    inside = figure.bbox.contains
    cut = [text for text, box in drawn.items() if not (inside(*box.p0) and inside(*box.p1))]
    return cut + [(a, b) for a, b in combinations(drawn, 2) if drawn[a].overlaps(drawn[b])]


@pytest.mark.parametrize("room", AXES)
@pytest.mark.parametrize("plot", PLOTS)
def test_no_text_is_cut_off_or_covered(plot, room, monkeypatch, caplog):
    axes = AXES[room]()
    width = axes.figure.get_figwidth()
    PLOTS[plot](axes)
    assert faults(axes.figure, monkeypatch) == []
    assert axes.figure.get_figwidth() == width
    assert axes.bbox.width / axes.figure.dpi > 2 and "crowded" not in caplog.text


def test_a_figure_with_room_keeps_its_size_and_a_shared_one_is_never_resized(caplog):
    assert zsim.plot_curves(runs(), "imbalance", ax=AXES["plain"]()).figure.get_figheight() == 2.5
    figure = Figure((2 * COLUMN, 2))
    owners().plot_timeline(figure.subplots(1, 2)[0])
    assert figure.get_figheight() == 2 and "inches more height" in caplog.text


def test_clearing_the_title_clears_the_subtitle():
    axes = owners().plot_peaks(AXES["plain"]())
    (subtitle,) = (text for text in axes.texts if text.get_text().startswith("steady"))
    assert subtitle.get_visible()
    axes.set_title("", loc="left")
    assert not subtitle.get_visible()


def test_panels_may_share_an_axis():
    upper, lower = Figure(layout="constrained", figsize=(6, 7)).subplots(2, sharex=True)
    result = zsim.simulate({"model": "gpt2", "cluster": {"ranks": 2}})
    for panel in (upper, lower):
        result.plot_owners(panel)
    assert not upper.get_xticklabels() and lower.get_xticklabels()
