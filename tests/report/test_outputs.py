"""The screen, the files and the plots."""

import csv
import io
import json
import subprocess
import sys
import warnings
from itertools import pairwise

import pandas as pd
import pytest
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from support import SCENARIOS, scenario

import zsim
from zsim.report import excerpt
from zsim.report.charts.catalogue import PLOTS
from zsim.simulation.run import simulate

NAMES = [
    "=cmd|' /C calc'!A0",
    "[bold]a[/b]",
    r"$\frac{$",
    "\x1b[2Jwiped",
    "<script>alert(1)</script>",
]


@pytest.mark.parametrize("ranks", [8, 16_384])
def test_the_answer_comes_first_and_fits_one_screen(ranks, cli):
    lines = cli(
        "run", SCENARIOS / "llama-3-8b-zero.yaml", "--details", "--set", f"cluster.ranks={ranks}"
    ).out.splitlines()
    assert lines[0].startswith("fits: rank ")
    assert len(lines) <= 36
    assert max(map(len, lines)) <= 100


def test_help_imports_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "zsim", "--help"]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "typer" in imported
    assert not any(name in imported for name in ("pandas", "matplotlib", "numpy"))


def test_a_closed_pipe_is_quiet():
    command = [sys.executable, "-m", "zsim", "schema"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""


def test_version_presets_and_completion(cli):
    assert cli("--version").out.startswith("zsim 0.")
    assert {"llama-3-8b", "h200", "hybrid", "local-clip"} <= set(cli("presets").out.split())
    assert "--install-completion" in cli("--help").out


def test_the_public_names():
    assert sorted(zsim.__all__) == [
        *("DeadlockError", "Result", "Scenario", "ScenarioError", "checkpoint", "collective_time"),
        *("compare", "diagnose", "from_torch", "launch_files", "load", "plan", "plot_curves"),
        *("simulate", "verify"),
    ]
    assert all(callable(getattr(zsim, name)) for name in zsim.__all__)


def test_users_names_stay_text(cli, saved, tmp_path):
    params = [{"name": name, "shape": [100 - i]} for i, name in enumerate(NAMES)]
    saved({"params": params}, "$a_{$.json")
    path = saved(scenario("$a_{$.json", 8, sharding="torch-zero"))
    assert cli("run", path, "--out", tmp_path / "out").status == 0
    with (tmp_path / "out/parameters.csv").open() as file:
        assert [row["name"] for row in csv.DictReader(file)] == [f"'{NAMES[0]}", *NAMES[1:]]
    assert NAMES[-1] not in (tmp_path / "out/report.html").read_text()
    for name in NAMES:
        data = scenario({"params": [{"name": name, "shape": [9]}]}, sharding="torch-zero")
        assert name.replace("\x1b", r"\x1b") in cli("run", saved(data), "--details").out
    assert "&lt;script&gt;" in zsim.simulate(data)._repr_html_()


def test_the_trace_holds_the_timeline_and_the_peak(tmp_path):
    result = zsim.simulate(scenario(sharding="fsdp"))
    result.write(tmp_path)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    spans = [event for event in events if event["ph"] == "X" and event["pid"] == 0]
    own = result.timeline.query("rank == 0")
    assert sum(span["dur"] for span in spans) == pytest.approx(
        own.eval("end - start").sum() * 1e6, rel=1e-4
    )
    for lane in {span["tid"] for span in spans}:
        ordered = [span for span in spans if span["tid"] == lane]
        assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-6 for a, b in pairwise(ordered))
    counters = [sum(event["args"].values()) for event in events if event["ph"] == "C"]
    assert max(counters) == result.to_dict(advice=False)["peak_bytes"]


def test_a_reader_that_we_did_not_write_parses_the_trace(tmp_path):
    parser = pytest.importorskip("hta.common.trace_parser", reason="needs HolisticTraceAnalysis")
    from hta.configs.parser_config import ParserConfig

    result = zsim.simulate(scenario())
    result.write(tmp_path)
    _, table, names = parser.parse_trace_dataframe(
        str(tmp_path / "trace.json"), ParserConfig.get_default_cfg()
    )
    spans = table[(table.pid == 0) & (table.cat == names.get_sym_id_map()["compute"])]
    assert len(spans) == len(result.timeline.query("rank == 0 and kind == 'compute'")) > 0


def test_plots_draw_on_the_axes_given():
    cluster = {"stragglers": {1: 1.5}, "device": {"memory": "6 GiB"}}
    result = zsim.simulate(scenario("gpt2", 4, cluster, sharding="ddp"))
    timeline, owners, memory, balance = Figure().subplots(4)
    assert result.plot_timeline(timeline) is timeline
    assert result.plot_owners(owners) is owners
    assert "no pipeline" in result.plot_pipeline(Figure().add_subplot()).get_title("left")
    assert result.plot_memory(memory) is memory
    assert result.plot_balance(balance) is balance
    assert "waiting for another rank" in [text.get_text() for text in timeline.get_legend().texts]
    layers = [each for each in memory.collections if isinstance(each, PolyCollection)]
    top = max(layer.get_paths()[0].vertices[:, 1].max() for layer in layers)
    assert top * 2**30 == pytest.approx(result.to_dict(advice=False)["peak_bytes"])


def test_a_name_that_the_font_lacks_is_spelt_out_without_a_warning(saved):
    path = saved({"params": [{"name": "w", "shape": [100]}]}, "模型é.json")
    axes = zsim.simulate(scenario(str(path))).plot_timeline(Figure().subplots())
    with warnings.catch_warnings(action="error"):
        axes.figure.savefig(io.BytesIO())
    assert r"\u6a21\u578bé" in axes.get_title("left")


def test_peaks_by_rank_are_those_of_the_table():
    result = zsim.simulate(scenario("gpt2", 4, sharding="torch-zero"))
    axes = result.plot_peaks(Figure().add_subplot())
    for bars, name in zip(axes.collections, ("steady", "checkpoint"), strict=False):
        corners = bars.get_paths()[0].vertices.reshape(-1, 5, 2)
        assert corners[:, 2, 1] * 2**30 == pytest.approx(result.ranks[f"{name}_peak_bytes"])
        assert corners[:, :4, 0].mean(axis=1).round().tolist() == [0, 1, 2, 3]
    assert [text.get_text() for text in axes.get_legend().texts][:2] == ["steady", "checkpoint"]


def test_empty_panels_are_left_out(tmp_path):
    model = {"params": [{"name": "w", "shape": [100]}]}
    job = scenario(model, sharding="ddp")
    assert "peaks.png" in {path.name for path in zsim.simulate(job).write(tmp_path)}
    page = (tmp_path / "report.html").read_text()
    assert "Peaks by rank" in page
    assert "for backward</h3>" not in page


def test_help_names_every_plot(cli):
    unwrapped = "".join(cli("plot", "--help").out.split())
    assert f"Oneof{','.join(PLOTS)}." in unwrapped


@pytest.mark.parametrize("kind", PLOTS)
def test_each_plot_from_the_command_line(kind, cli, saved, tmp_path):
    data = {"lengths": {"median": 20}} if kind in ("lengths", "epoch") else None
    path = saved(scenario(ranks=1, sharding="ddp", optimizer="sgd", data=data))
    assert cli("plot", path, kind, "-o", tmp_path / "plot.svg").status == 0
    assert "<svg" in (tmp_path / "plot.svg").read_text()
    assert cli("plot", path, kind, "-o", tmp_path / "plot.bmp").status == 2


def test_files_past_the_limit_hold_the_steady_step_of_fewer_ranks(tmp_path, monkeypatch, caplog):
    job = scenario("gpt2", 8, parallel={"pipeline": 4}, training={"accumulation": 4})
    result = zsim.simulate(job)
    spans = result.timeline.query("kind != 'wait' and phase in ('forward', 'backward', 'update')")
    steady = spans.step.max()
    most = (spans.step == steady).sum() // 3  # Under three of the eight ranks.
    monkeypatch.setattr(excerpt, "MOST_SPANS", most)
    result.write(tmp_path)
    written = pd.read_csv(tmp_path / "timeline.csv")
    assert set(written.step) == {steady} and written["rank"].nunique() == 2
    assert set(pd.read_csv(tmp_path / "collectives.csv").step) == {steady}
    trace = json.loads((tmp_path / "trace.json").read_text())
    events = pd.DataFrame(trace["traceEvents"])
    assert (events.ph == "X").sum() == len(written)
    assert events.ts.min() == pytest.approx(written.start.min() * 1e6, rel=0.01)
    said = trace["otherData"]["ranks"]
    assert f"only step {steady}" in said and "2 of 8" in said and said in caplog.text

    monkeypatch.setattr(excerpt, "MOST_SPANS", most // 10)
    assert "only the update" in excerpt.excerpt_of(simulate(zsim.load(job))).remark
