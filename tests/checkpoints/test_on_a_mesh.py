"""Saves, loads and moves with tensor, pipeline and expert parallelism, against counts by hand."""

import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import scenario

import zsim
from zsim.partition.placement import Cut
from zsim.partition.reshard import Box, within
from zsim.study.checkpoints import study_checkpoint

LAYERS, HIDDEN, FFN, VOCAB, EXPERTS = 4, 16, 32, 64, 4
DENSE = {"layers": LAYERS, "hidden": HIDDEN, "heads": 4, "ffn": FFN, "vocab": VOCAB}
DENSE["gated_mlp"] = True
TIED = DENSE | {"tied_embeddings": True}
MIXTURE = DENSE | {"experts": EXPERTS, "experts_per_token": 2}
EMBEDDING, NORMS, MLP = VOCAB * HIDDEN, (2 * LAYERS + 1) * HIDDEN, 3 * HIDDEN * FFN
P = 2 * EMBEDDING + NORMS + LAYERS * (4 * HIDDEN**2 + MLP)
P_MIXTURE = P + LAYERS * ((EXPERTS - 1) * MLP + EXPERTS * HIDDEN)
MESH = {"tensor": 2, "pipeline": 2}
BYTES = {"generic": 14, "megatron": 14, "fsdp": 12}
"""Per parameter: fp32 master and moments, and but for FSDP2 a 16-bit weight."""


def job(framework, mode=None, model=DENSE, parallel=MESH, ranks=8, **checkpoint):
    return scenario(
        model,
        ranks,
        sharding=framework,
        parallel=parallel,
        training={"sequence_length": 16, "accumulation": 4, "steps": 2},
        checkpoint=checkpoint | ({"mode": mode} if mode else {}),
    )


def study(data, **options):
    return study_checkpoint(zsim.load(data), **options)


def phase_of(found, name):
    return next(phase for phase in found.phases() if phase["phase"] == name)


@pytest.mark.parametrize(
    ("framework", "mode"),
    [
        ("generic", "sharded"),
        ("generic", "consolidated"),
        ("fsdp", "async"),
        ("fsdp", "consolidated"),
        ("megatron", "fully_reshardable"),
        ("megatron", "fully_reshardable_mem_efficient"),
    ],
)
@pytest.mark.parametrize(
    ("model", "parallel", "count"),
    [(DENSE, MESH, P), (MIXTURE, MESH | {"expert": 2}, P_MIXTURE)],
)
def test_a_mesh_writes_each_element_once(framework, mode, model, parallel, count):
    assert study(job(framework, mode, model, parallel)).files.size == BYTES[framework] * count


def test_rows_that_do_not_divide_are_not_counted_twice():
    data = job("fsdp", model=DENSE | {"vocab": VOCAB + 1}, parallel={"tensor": 4})
    found = study(data, parallel={"tensor": 2})
    assert found.files.size == 12 * (P + 2 * HIDDEN)
    assert found.moves.bytes.sum() == 12 * (P + 2 * HIDDEN + NORMS)
    assert found.reads.sum() > found.moves.bytes.sum()  # Old chunks are read whole.


@pytest.mark.parametrize("mode", ["dp_reshardable", "dp_zero_gather_scatter"])
def test_megatrons_flat_buffers_keep_the_state_of_replicas(mode):
    """Each tensor rank has the norms, and the last stage the embedding; weights go once."""
    files = study(job("megatron", mode, TIED)).files
    assert (files.optimizer.sum(), files.weights.sum()) == (12 * (P + NORMS), 2 * (P - EMBEDDING))
    assert np.count_nonzero(files.optimizer) == (8 if mode == "dp_reshardable" else 4)


def test_a_tied_embedding_is_written_once_by_megatron_and_under_each_name_by_pytorch():
    assert study(job("megatron", "fully_reshardable", TIED)).files.size == 14 * (P - EMBEDDING)
    assert study(job("generic", "consolidated", TIED)).files.size == 14 * (P - EMBEDDING)
    assert study(job("generic", "sharded", TIED)).files.size == 14 * P


def test_a_consolidated_save_and_an_export_assemble_the_whole_model_on_the_target():
    data = job("fsdp", "consolidated", target_rank=5, export="gather")
    found, result = study(data), zsim.simulate(data)
    assert np.flatnonzero(found.files.total).tolist() == [5]
    assert result.ranks.checkpoint_host_peak_bytes.tolist() == [0] * 5 + [8 * P, 0, 0]
    assert phase_of(found, "export")["host"]["peak_bytes"] == 4 * P
    assert found.reads.tolist() == [0] * 5 + [12 * P, 0, 0]
    first_stage = (P - HIDDEN) // 2  # The last norm is on the other.
    calls = result.collectives_of(5).query("phase == 'save'")
    assert calls.query("op == 'recv'").bytes.tolist() == [4 * first_stage, 8 * first_stage]
    assert calls.query("axis == 'tensor'").bytes.tolist() == [n * (P - NORMS) for n in (2, 4)]


def test_all_stages_share_the_file_system():
    data = job("generic", parallel={"pipeline": 2, "layers": [1, 3]}, ranks=2)
    data["cluster"]["storage"] = {"bandwidth": "1 MB/s"}
    assert study(data).saving.stall.write == pytest.approx(14 * P / 1e6)


@pytest.mark.parametrize(("start", "copies"), [("every-rank", 8), ("one-rank", 1)])
def test_a_loader_holds_the_whole_model(start, copies):
    found = study(job("generic", model=TIED, start=start))
    assert phase_of(found, "init")["host"]["peak_bytes"] == copies * 2 * (P - EMBEDDING)


def test_megatrons_reshardable_format_loads_the_data_groups_state_on_every_rank():
    piece = (P - NORMS) // 2 + NORMS
    found = study(job("megatron", "fully_reshardable", parallel={"tensor": 2}))
    assert set(found.reads) == {14 * piece}
    joined = LAYERS * 2 * HIDDEN * FFN // 2  # The state of gate and up is joined in a copy.
    assert phase_of(found, "resume")["host"]["peak_bytes"] == 8 * 12 * (piece + joined)


def test_one_ranks_own_file_lacks_the_other_stages_and_pieces():
    found = study(job("generic", only_target=True, ranks=4))
    kept = (P - NORMS) // 4 + LAYERS * HIDDEN
    assert (found.files.size, sum(found.missing.values())) == (14 * kept, P - kept)


@pytest.mark.parametrize(
    ("framework", "mode", "change", "allowed"),
    [
        ("fsdp", "sharded", {"parallel": {"tensor": 4, "pipeline": 1}}, True),
        ("megatron", "sharded", {"resume_on": 16}, True),
        ("megatron", "dp_reshardable", {"parallel": {"context": 2}}, True),
        ("megatron", "dp_reshardable", {"parallel": {"tensor": 4}}, False),
        ("megatron", "async", {"parallel": {"virtual_stages": 2}}, False),
        ("megatron", "dp_zero_gather_scatter", {"parallel": {"pipeline": 4}}, False),
        ("megatron", "fully_reshardable", {"parallel": {"tensor": 1, "pipeline": 4}}, True),
    ],
)
def test_which_formats_resume_on_another_mesh(framework, mode, change, allowed):
    """As the docstring of Megatron's `DistributedOptimizer.sharded_state_dict` has it."""
    obstacle = study(job(framework, mode), **change).obstacle
    assert obstacle is None if allowed else "fully_reshardable" in obstacle


def test_megatrons_layer_wise_optimizer_is_bound_to_its_data_ranks():
    data = job({"framework": "megatron", "partition": "snake"})
    assert "fixed 2 ranks" in study(data, resume_on=16).obstacle


@pytest.mark.parametrize(
    ("framework", "model", "old", "new", "count"),
    [
        ("generic", DENSE, {}, MESH, P + NORMS),  # Only the new job fuses its projections.
        ("generic", TIED, MESH, {"tensor": 4, "pipeline": 1}, P - EMBEDDING + 3 * NORMS),
        ("generic", TIED, {}, {"pipeline": 4}, P),
        ("fsdp", MIXTURE, {"expert": 4}, {"expert": 2, "pipeline": 2}, P_MIXTURE),
    ],
)
def test_moves_bring_each_new_rank_the_state_that_it_holds(framework, model, old, new, count):
    found = study(job(framework, model=model, parallel=old), parallel=new)
    held = found.resuming.rank_columns["owned_elements"]
    assert found.moves.groupby("new_rank").bytes.sum().tolist() == (12 * held).tolist()
    assert found.moves.bytes.sum() == 12 * count


def test_the_moves_of_a_matrix_that_is_cut_by_columns():
    """Rank 2d + t had half d of the rows of half t of the columns; rank r needs quarter r."""
    found = study(job("fsdp", parallel={"tensor": 2}, ranks=4), parallel={"tensor": 4})
    moves = found.moves.query("tensor == 'model.layers.0.mlp.down_proj.weight'")
    assert moves[["new_rank", "region", "start", "stop", "old_rank"]].to_numpy().tolist() == [
        [r, f"[0:16, {8 * r}:{8 * r + 8}]", 64 * d, 64 * d + 64, 2 * d + r // 2]
        for r in range(4)
        for d in range(2)
    ]


@given(st.lists(st.integers(1, 5), min_size=1, max_size=3), st.integers(1, 9), st.data())
def test_a_box_has_the_owners_of_the_array_that_it_is_sliced_from(shape, chunk, data):
    low = [data.draw(st.integers(0, size - 1)) for size in shape]
    high = [data.draw(st.integers(a + 1, size)) for a, size in zip(low, shape, strict=True)]
    offset, count = data.draw(st.integers(0, 7)), math.prod(shape)
    owners = (np.arange(offset, offset + count) // chunk).reshape(shape)
    box = Box(offset, tuple(shape), tuple(low), tuple(high))
    pieces = within(Cut(offset + count, 0, chunk), box).pieces()
    expected = owners[tuple(map(slice, low, high))].ravel()
    assert np.repeat(pieces.rank, pieces.elements).tolist() == expected.tolist()


def test_the_command_names_the_new_mesh_even_where_megatrons_options_state_the_old(cli, saved):
    options = {"tensor_model_parallel_size": 2, "pipeline_model_parallel_size": 2}
    path = saved(job({"framework": "megatron", "options": options}, parallel={}))
    run = cli("checkpoint", path, "--parallel", "tensor=4", "--resume-on", "16", "--json")
    moved = json.loads(run.out)["reshard"]
    assert [moved["parallel"][axis] for axis in ("tensor", "pipeline", "data")] == [4, 2, 2]
    assert "tensor from 2 to 4" in moved["obstacle"]
    assert "did you mean" in cli("checkpoint", path, "--parallel", "tensr=4").err
