"""The report points at slow nodes and stragglers, and says when a bar merges transfers."""

import pytest
from support import inventory, scenario

import zsim
from zsim.analysis.advice import limits_of
from zsim.report.charts import spans
from zsim.report.charts.chart import Boxes, Labels
from zsim.report.charts.timeline import timeline_chart
from zsim.report.excerpt import excerpt_of
from zsim.report.trace import trace_of
from zsim.report.traffic import waiting_sentence
from zsim.simulation.run import simulate

NETWORK = {"ranks_per_node": 2, "inter_node": {"bandwidth": "1 GB/s", "ideal": True}}


def outcome_of(ranks, cluster, model="gpt2", **sections):
    return simulate(zsim.load(scenario(model, ranks, cluster, **sections)))


def texts_of(chart):
    return {text for mark in chart.marks if isinstance(mark, Labels) for text in mark.texts}


def tips_of(chart):
    return [tip for mark in chart.marks if isinstance(mark, Boxes) for tip in mark.tips]


def transfers_in_trace(outcome):
    events = trace_of(outcome, excerpt_of(outcome))["traceEvents"]
    return [event for event in events if event.get("cat") == "transfer"]


def test_the_timeline_the_waiting_and_the_limit_name_a_slow_node():
    outcome = outcome_of(8, NETWORK | {"slow_nodes": {2: 4}}, sharding="ddp")
    chart = timeline_chart(outcome)
    assert chart.headings[0].text == "ranks 4-5: node 2, network 4 x as slow"
    assert any("held up by the slow network of node 2" in tip for tip in tips_of(chart))
    slowed = {(e["args"]["op"], e["args"].get("slow_node")) for e in transfers_in_trace(outcome)}
    assert {("all_reduce", 2), ("copy", None)} <= slowed
    assert "cross node 2 (ranks 4-5), whose network is 4 x as slow" in waiting_sentence(outcome)
    first = limits_of(outcome)[0]
    assert first.cause == "slow node 2"
    assert first.step_time_without == outcome_of(8, NETWORK, sharding="ddp").step_time


def test_a_node_that_is_hardly_slow_does_not_hide_the_network():
    limits = limits_of(outcome_of(8, NETWORK | {"slow_nodes": {2: 1.1}}, sharding="ddp"))
    assert [limit.cause for limit in limits[:2]] == ["the link between nodes", "slow node 2"]


def test_a_slow_node_that_nothing_crosses_costs_nothing():
    outcome = outcome_of(2, NETWORK | {"slow_nodes": {0: 4}}, sharding="ddp")
    assert outcome.step_time == outcome_of(2, NETWORK, sharding="ddp").step_time
    assert waiting_sentence(outcome).startswith("no rank stands still for node 0")


def test_a_range_of_stragglers_is_one_class():
    outcome = outcome_of(8, {"stragglers": {"2-5": 2, 7: 1.2}}, sharding="ddp")
    assert timeline_chart(outcome).headings[0].text == "ranks 2-5: stragglers, 2 x as slow"
    assert waiting_sentence(outcome).startswith("the other 4 ranks wait for ranks 2-5, stragglers")
    assert waiting_sentence(outcome).endswith("Also slow: rank 7, a straggler 1.2 x as slow")


def test_a_straggler_is_named_though_another_rank_is_busier():
    """The last stage has the vocabulary's head, and rank 1 is in the first."""
    model = {"layers": 2, "hidden": 1024, "heads": 8, "vocab": 128_000}
    mesh = {"parallel": {"pipeline": 2, "tensor": 2}, "training": {"micro_batch": 16}}
    outcome = outcome_of(4, {"stragglers": {1: 1.5}}, model, sharding="megatron", **mesh)
    named = "Rank 1, a straggler 1.5 x as slow, is not the busiest, but ranks 0, "
    assert named in waiting_sentence(outcome)


@pytest.fixture(scope="module")
def four_buckets():
    sharding = {"stage": 0, "options": {"bucket_size": "1 MiB", "overlap": False}}
    return outcome_of(2, {}, inventory(*[2**20] * 4), sharding=sharding)


def test_a_label_over_several_transfers_counts_them(four_buckets):
    assert "8.00 MiB in 4 calls" in texts_of(timeline_chart(four_buckets))


def test_a_box_that_merges_short_transfers_counts_them(monkeypatch):
    monkeypatch.setattr(spans, "_MOST_BOXES", 1)
    sharding = {"stage": 0, "options": {"bucket_size": "1 KiB", "overlap": False}}
    outcome = outcome_of(2, {}, inventory(2**32, *[1024] * 5), sharding=sharding)
    assert any("transfers, " in tip for tip in tips_of(timeline_chart(outcome)))


def test_a_span_that_stands_for_several_calls_says_so():
    """Adafactor sums three times for each of the three matrices."""
    model = inventory(*[(64, 64)] * 3)
    outcome = outcome_of(2, {}, model, sharding="fsdp", optimizer={"name": "adafactor"})
    assert "all_reduce, 9 calls" in {event["name"] for event in transfers_in_trace(outcome)}
    assert any(" in 9 calls, sent by" in tip for tip in tips_of(timeline_chart(outcome)))
