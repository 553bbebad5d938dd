"""Pipelines against their closed forms."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import scenario, steady_collectives

import zsim
from zsim.parallel.assignment import assign_layers
from zsim.parallel.schedules import Pipeline

FREE_LINKS = {"intra_node": {"bandwidth": "1000 TB/s", "latency": 0}}


def blocks_only(count):
    """Equal blocks, without an embedding or a head to make the ends heavier."""
    return {"params": [{"name": f"layers.{i}.weight", "shape": [8192, 8192]} for i in range(count)]}


def sizes(layers, **more):
    return {"layers": layers, "hidden": 256, "heads": 4, "vocab": 16} | more


def run(model, ranks, batches, framework="generic", training=None, **parallel):
    training = {"accumulation": batches, "steps": 2} | (training or {})
    parallel = {"pipeline": ranks} | parallel
    return zsim.simulate(
        scenario(model, ranks, FREE_LINKS, training=training, parallel=parallel, sharding=framework)
    )


def idle_share(result):
    """The first rank's bubble over its work."""
    passes = result.passes
    own = passes[passes.pipeline_rank == 0]
    return (passes.end.max() - passes.start.min()) / (own.end - own.start).sum() - 1


@pytest.mark.parametrize(
    ("framework", "schedule", "chunks"),
    [
        ("generic", "gpipe", 1),
        ("generic", "1f1b", 1),
        ("megatron", "1f1b", 2),
        ("megatron", "1f1b", 4),
        ("generic", "1f1b", 2),
    ],
)
@pytest.mark.parametrize(("ranks", "batches"), [(2, 4), (4, 8)])
def test_the_bubble_is_that_of_narayanan_et_al(framework, schedule, chunks, ranks, batches):
    long = {"sequence_length": 2**20}
    result = run(
        blocks_only(64), ranks, batches, framework, long, schedule=schedule, virtual_stages=chunks
    )
    assert idle_share(result) == pytest.approx((ranks - 1) / (chunks * batches), rel=0.05)


def finish_time(pipeline):
    """With F, I and W of one unit each and messages that take no time."""
    ends, clocks = {}, [0] * pipeline.ranks
    waiting = [pipeline.slots(rank)[::-1] for rank in range(pipeline.ranks)]
    while any(waiting):
        before = len(ends)
        for rank, actions in enumerate(waiting):
            while actions:
                kind, batch, chunk = actions[-1]
                here = pipeline.position(rank, chunk)
                if kind == "F":
                    needs = ("F", batch, here - 1) if here else None
                elif kind == "W":
                    needs = "I", batch, here
                else:
                    needs = (
                        ("I", batch, here + 1) if here + 1 < pipeline.length else ("F", batch, here)
                    )
                if needs and needs not in ends:
                    break
                clocks[rank] = max(clocks[rank], ends.get(needs, 0)) + (2 if kind == "B" else 1)
                ends["I" if kind == "B" else kind, batch, here] = clocks[rank]
                actions.pop()
        assert len(ends) > before, "deadlock"
    return max(clocks)


@pytest.mark.parametrize("ranks", [2, 3, 4, 8])
def test_split_backwards_shrink_the_bubble_as_qi_et_al_say(ranks):
    batches = 4 * ranks
    plain, halved = (Pipeline(batches, ranks, 1, name, ranks) for name in ("1f1b", "zero-bubble"))
    assert finish_time(plain) == 3 * batches + (ranks - 1) * (1 + 1 + 1)
    assert finish_time(halved) == 3 * batches + (ranks - 1) * (1 + 1 - 1)
    # In a V no rank idles between its first pass and its last; the last one only starts late.
    assert finish_time(Pipeline(batches, ranks, 2, "zero-bubble-v")) == 6 * batches + ranks - 1


def most_in_flight(pipeline, rank):
    alive = most = 0
    for action in pipeline.slots(rank):
        alive += {"F": 1, "I": 0, "B": -1, "W": -1}[action.kind]
        most = max(most, alive)
    assert alive == 0
    return most


@given(st.integers(2, 8), st.integers(2, 5), st.integers(2, 4), st.data())
def test_chunks_in_flight(p, rounds, v, data):
    m, r = p * rounds, data.draw(st.integers(0, p - 1))
    assert most_in_flight(Pipeline(m, p, 1, "gpipe"), r) == m
    assert most_in_flight(Pipeline(m, p, 1, "1f1b"), r) == p - r
    interleaved = min(2 * (p - r - 1) + (v - 1) * p + 1, m * v)
    assert most_in_flight(Pipeline(m, p, v, "1f1b", p), r) == interleaved
    assert most_in_flight(Pipeline(m, p, 1, "zero-bubble", p), r) == p
    assert most_in_flight(Pipeline(m, p, 2, "zero-bubble-v"), r) == 2 * p
    assert most_in_flight(Pipeline(m, p, 2, "dualpipe-v"), r) == 2 * p + 1


def test_every_micro_batch_in_flight_counts_in_the_peak():
    def peaks(batches, schedule):
        result = run(sizes(8), 4, batches, training={"sequence_length": 4096}, schedule=schedule)
        return result.ranks.steady_peak_bytes.to_numpy()

    one, each = peaks(1, "gpipe"), peaks(2, "gpipe") - peaks(1, "gpipe")
    assert (each > 2 * 4096 * 256 * 2).all()  # At least the inputs of two blocks.
    assert peaks(8, "gpipe") == pytest.approx(one + 7 * each, rel=0.01)
    assert peaks(8, "1f1b") == pytest.approx(one + [3, 2, 1, 0] * each, rel=0.01)


@pytest.mark.parametrize(
    ("schedule", "chunks", "boundaries"),
    [("1f1b", 1, 1), ("1f1b", 3, 5), ("zero-bubble", 2, 3), ("zero-bubble-v", 2, 2)],
)
def test_each_boundary_carries_one_message_each_way(schedule, chunks, boundaries):
    result = run(sizes(12), 2, 4, schedule=schedule, virtual_stages=chunks)
    rows = steady_collectives(result)
    for op in ("send", "recv"):
        assert list(rows.bytes[rows.op == op]) == [2048 * 256 * 2] * 4 * boundaries


@pytest.mark.parametrize("framework", ["generic", "megatron", "fsdp"])
def test_a_tied_embedding_is_held_and_summed_at_both_ends(framework):
    tied, untied = (run(sizes(3, tied_embeddings=tie), 3, 3, framework) for tie in (True, False))
    assert list(tied.ranks.parameter_elements) == list(untied.ranks.parameter_elements)
    sums = []
    for rank in range(3):
        rows = tied.collectives_of(rank)
        sums.append(len(rows[(rows.op == "all_reduce") & (rows.step == 2) & (rows.bytes > 8)]))
    assert sums == [1, 0, 1]


@pytest.mark.parametrize(
    ("blocks", "chunks", "counts"),
    [
        (8, 4, (2, 2, 2, 2)),
        (126, 16, (7, *[8] * 14, 7)),
        (126, 128, (0, *[1] * 126, 0)),
        (61, 16, (3, *[4] * 14, 2)),
        (7, 4, (1, 3, 2, 1)),
        (3, 2, (2, 1)),
    ],
)
def test_blocks_are_dealt_with_the_ends_counting_as_one(blocks, chunks, counts):
    assert assign_layers(blocks, chunks) == counts


def test_stated_activations_are_dealt_with_the_blocks():
    def peaks(stated):
        result = run(sizes(8), 4, 8, training={"activation_memory": stated})
        return result.ranks.steady_peak_bytes.to_numpy() / 2**30

    assert peaks("8 GiB") - peaks("4 GiB") == pytest.approx([4, 3, 2, 1], abs=0.01)


@pytest.mark.parametrize("framework", ["generic", "fsdp", "megatron"])
def test_a_rank_with_nothing_to_train_still_takes_part(framework):
    adapted = {"source": sizes(2), "lora": {"rank": 2, "targets": "all-linear"}}
    result = run(adapted, 4, 4, framework)
    assert list(result.ranks.moment_bytes > 0) == [False, True, True, False]
    assert result.to_dict(advice=False)["step_time"] > 0
