"""What the tables say of transfers, owners and pipeline ranks."""

import pandas as pd
import pytest
from support import inventory, scenario

import zsim
from zsim.program.operations import STEP_PHASES
from zsim.result import tables
from zsim.result.timeline import distinct_spans

SMALL = {"layers": 4, "hidden": 64, "heads": 4, "vocab": 128, "tied_embeddings": False}


@pytest.fixture(scope="module")
def owners():
    """Two replicas of two owners. The first owner has three times the second's share."""
    sharding = {"stage": 1, "partition": "greedy", "shard_group": 2}
    return zsim.simulate(scenario(inventory(3 * 10**8, 10**8), 4, sharding=sharding))


@pytest.fixture(scope="module")
def on_a_mesh():
    training = {"accumulation": 4, "sequence_length": 32}
    parallel = {"tensor": 2, "context": 2, "pipeline": 2}
    return zsim.simulate(scenario(SMALL, 8, training=training, parallel=parallel))


def test_a_broadcast_names_its_owner_among_all_ranks(owners):
    sent = owners.timeline_of(3).query("step == 3 and op == 'broadcast' and kind == 'transfer'")
    assert sent.groupby("root")["bytes"].sum().to_dict() == {2: 6 * 10**8, 3: 2 * 10**8}
    assert set(sent["group"]) == {"2-3"}


def test_the_smaller_owner_waits_for_the_larger_who_is_critical(owners):
    update = owners.timeline.query("step == 3 and name == 'update'")
    waits = update.query("kind == 'wait'")
    assert dict(zip(waits["rank"], waits["waits_for"], strict=True)) == {1: 0, 3: 2}
    assert set(update.query("critical")["rank"]) == {0, 2}


def test_the_critical_path_covers_the_step(on_a_mesh):
    path = on_a_mesh.timeline.query("critical").sort_values("start")
    reached = path["end"].cummax()
    assert (path["start"] <= reached.shift(fill_value=path["start"].min()) + 1e-11).all()
    assert reached.max() - path["start"].min() >= on_a_mesh.step_time - 1e-11
    assert len(path) < len(on_a_mesh.timeline.query("step == 3"))


def test_traffic_adds_up_the_timeline_and_the_step(on_a_mesh):
    traffic, figures = on_a_mesh.traffic, on_a_mesh.to_dict(advice=False)
    moved = on_a_mesh.timeline.query("step == 3 and kind == 'transfer' and phase != 'save'")
    expected = (moved.groupby("op")["bytes"].sum() / 8).to_dict()
    assert traffic.groupby("op")["bytes"].sum().to_dict() == pytest.approx(expected, abs=1)
    assert traffic["exposed"].sum() == pytest.approx(figures["exposed_communication"])
    assert sum(figures["exposed_by_axis"].values()) == pytest.approx(traffic["exposed"].sum())
    assert 0 < figures["bubble"] <= figures["waiting"]


def test_a_ring_hop_is_a_send_and_a_receive(on_a_mesh):
    hops = on_a_mesh.collectives_of(5).query("axis == 'context' and op in ('send', 'recv')")
    assert list(hops["op"]) == ["send", "recv"] * (len(hops) // 2) != []


def test_each_rank_knows_its_peers_and_its_part(on_a_mesh):
    peers = on_a_mesh.groups(5)
    assert (peers["tensor"], peers["context"], peers["pipeline"]) == ((4, 5), (5, 7), (1, 5))
    table = on_a_mesh.ownership.eval("elements = (stop - start) // stride")
    assert table.groupby("rank")["elements"].sum().tolist() == list(on_a_mesh.ranks.owned_elements)
    assert on_a_mesh.operators.query("kind == 'attention'")["count"].sum() == 2
    device = on_a_mesh.to_dict(advice=False)["device"]
    assert device["pipeline_rank"] == device["rank"] // 4


@pytest.mark.parametrize("rank", [-1, 8, "0", 1.5])
def test_a_rank_that_does_not_exist_is_refused(on_a_mesh, rank):
    for ask in (on_a_mesh.groups, on_a_mesh.timeline_of, on_a_mesh.collectives_of):
        with pytest.raises(zsim.ScenarioError, match="the ranks are 0 to 7"):
            ask(rank)


def test_a_thinned_memory_curve_keeps_each_phase_s_peak(on_a_mesh, monkeypatch):
    def peaks():
        table = tables.levels(on_a_mesh._outcome, "device", 0).set_index(["step", "phase"])
        totals = table.drop(columns="time").sum(axis=1)
        return len(table), totals.groupby(level=[0, 1]).max().to_dict()

    rows, expected = peaks()
    monkeypatch.setattr(tables, "MOST_EVENTS", 0)
    fewer, found = peaks()
    assert fewer < rows
    assert found == expected


def test_distinct_spans_stand_for_the_whole_step(on_a_mesh):
    outcome, keys = on_a_mesh._outcome, ["kind", "name"]
    spans = distinct_spans(outcome, [5])
    few = pd.DataFrame({name: spans[name] for name in (*keys, "count", "exposed")})
    every = tables.timeline(outcome, [5], STEP_PHASES).groupby(keys)["exposed"]
    assert few["count"].max() > 1
    assert few.groupby(keys)["count"].sum().to_dict() == every.size().to_dict()
    exposed = few.assign(exposed=few["exposed"] * few["count"]).groupby(keys)["exposed"]
    assert exposed.sum().to_dict() == pytest.approx(every.sum().to_dict())
