"""The memory and time of start-up, saves, resumes and exports, against counts by hand."""

from itertools import pairwise

import numpy as np
import pytest
from support import inventory, scenario

import zsim
from zsim.checkpointing.formats import bytes_read
from zsim.checkpointing.resharding import chunks_read
from zsim.result.timing import phase_seconds
from zsim.simulation.run import layouts_of, simulate

GIB = 2**30
LLAMA_70B, QWEN_7B = 70_553_706_496, 7_615_616_512
LARGE, SMALL = 4_000_000, 2_000_000
P, W = LARGE + 2 * SMALL, 4
MODEL = inventory(LARGE, SMALL, SMALL)
TUNED = inventory(LARGE, SMALL, SMALL, frozen=[0])
"""Half of it is frozen."""
BLOCKS = {"layers": 4, "hidden": 16, "heads": 4, "ffn": 32, "vocab": 64, "gated_mlp": True}
NO_FROZEN = {"exclude_frozen_parameters": True}
OFFLOAD = {"offload_optimizer": {"device": "cpu", "pin_memory": False}}


def deepspeed(stage, **zero):
    options = {"bf16": {"enabled": True}, "zero_optimization": {"stage": stage, **zero}}
    return {"framework": "deepspeed", "options": options}


def run(sharding, model=MODEL, ranks=W, cluster=None, training=None, **checkpoint):
    data = scenario(model, ranks, cluster, sharding=sharding, checkpoint=checkpoint)
    return simulate(zsim.load(data | {"training": {"activation_memory": 0} | (training or {})}))


def host(outcome, phase):
    return outcome.verdict_in((phase,)).host.point.bytes


def device(outcome, phase):
    return outcome.verdict_in((phase,)).device.point.bytes


def above_rest(outcome, phase):
    return device(outcome, phase) - outcome.rank_columns["resting_bytes"].max()


def copied(outcome, phase, name, rank=0):
    """Return the bytes of each copy or collective of this name that the rank takes part in."""
    cohort = outcome.run.cohorts[outcome.run.cohort_of_rank[rank]]
    passes = cohort.passes_in((phase,), outcome.steady_step)
    operations = (span.operation for index in passes for span in cohort.traces[index].spans)
    sizes = (op.bytes for op in operations if op.name == name)
    return [int(size if np.isscalar(size) else size[rank]) for size in sizes]


def test_one_rank_reads_fsdp2s_file_and_it_is_saved_in_two_turns():
    outcome = run("fsdp", "llama-3-70b", 64, mode="consolidated", resume="host")
    assert host(outcome, "save") == host(outcome, "resume") == 8 * LLAMA_70B


@pytest.mark.parametrize(
    ("framework", "in_turns", "width", "writes"),
    [
        ("fsdp", None, 8, [4, 8]),
        ("fsdp", False, 12, [12]),
        ("fsdp1", None, 12, [12]),
        ("fsdp1", True, 8, [4, 8]),
        ("generic", None, 12, [2, 12]),
    ],
)
def test_full_state_dicts_in_one_turn_or_two(framework, in_turns, width, writes):
    outcome = run(framework, mode="consolidated", save_in_turns=in_turns)
    assert host(outcome, "save") == width * P
    assert copied(outcome, "save", "write") == [each * P for each in writes]
    assert sum(copied(outcome, "save", "copy to host")) == sum(writes) * P


@pytest.mark.parametrize(("excluded", "weights"), [(False, 4 * P), (True, 2 * P)])
def test_fsdp2_broadcasts_each_file_and_leaves_a_copy_of_each_shard_on_the_host(excluded, weights):
    settings = {"mode": "consolidated", "exclude_frozen_parameters": excluded, "target_rank": 2}
    outcome = run("fsdp", TUNED, resume="host", **settings)
    assert host(outcome, "resume") == max(2 * weights, 4 * P)
    assert above_rest(outcome, "resume") == 4 * LARGE
    for name in ("read", "copy to device", "loaded checkpoint"):
        assert copied(outcome, "resume", name, 2) == [weights, 4 * P]
    assert not any(copied(outcome, "resume", "read", 0))


@pytest.mark.parametrize(("original", "unit"), [(False, P), (True, LARGE)])
def test_every_rank_of_fsdp1_reads_the_weights(original, unit):
    """A model without blocks is one flat parameter. Both moments of a parameter arrive at once."""
    sharding = {"framework": "fsdp1", "options": {"use_orig_params": original}}
    outcome = run(sharding, resume="host")
    assert host(outcome, "resume") == W * 4 * P
    assert above_rest(outcome, "resume") == 8 * unit
    assert [copied(outcome, "resume", "read", r) for r in (0, 1)] == [[4 * P, 8 * P], [4 * P, 0]]


def test_fsdp1_loads_a_sharded_checkpoint_into_a_second_copy():
    outcome = run("fsdp1", mode="sharded", resume="host")
    assert above_rest(outcome, "resume") == 12 * P // W + 4 * P


def test_a_distributed_checkpoint_holds_two_chunks_where_it_is_loaded():
    through_host, direct = (run("fsdp", resume=way) for way in ("host", "device"))
    assert (host(through_host, "resume"), above_rest(through_host, "resume")) == (2 * 4 * LARGE, 0)
    assert (host(direct, "resume"), above_rest(direct, "resume")) == (0, 2 * 4 * LARGE // W)
    assert copied(direct, "resume", "copy to device") == [12 * P // W]
    assert host(run("ddp", mode="sharded", resume="host"), "resume") == W * 2 * 4 * LARGE


def test_reading_whole_chunks_takes_its_time():
    storage = {"storage": {"bandwidth": "1 GB/s"}}
    data = scenario(MODEL, 8, storage, sharding="fsdp", checkpoint={"resume": "host"})
    old = layouts_of(zsim.load(scenario(MODEL, 2, sharding="fsdp")))
    seconds = phase_seconds(simulate(zsim.load(data), resumes_from=old).run, "resume")
    assert seconds == pytest.approx(8 * (12 * P / 2) / 1e9, rel=0.01)


def layouts(sharding, ranks, model=BLOCKS, **parallel):
    training = {"sequence_length": 16, "accumulation": 4}
    data = scenario(model, ranks, sharding=sharding, parallel=parallel, training=training)
    return layouts_of(zsim.load(data))


def test_chunks_on_another_mesh():
    """Every matrix is cut in two for the old job. A new rank needs both halves, or one of them."""
    count, norms = 12_432, 9 * 16
    old = layouts("fsdp", 2, tensor=2)
    assert chunks_read(old, layouts("fsdp", 1)).total.tolist() == [12 * count]
    half = 12 * ((count - norms) // 2 + norms)
    assert chunks_read(old, layouts("fsdp", 4, tensor=4)).total.tolist() == [half] * 4
    stages = chunks_read(old, layouts("fsdp", 2, pipeline=2))
    assert stages.total.tolist() == [6 * (count - 16), 6 * (count + 16)]
    assert stages.largest.tolist() == [4 * 64 * 16 // 2] * 2


def test_replicas_and_unsharded_weights_are_read_by_each_rank():
    hybrid = {"framework": "generic", "stage": 1, "partition": "tensor-slice", "shard_group": 4}
    old, new = layouts(hybrid | {"shard_group": 2}, 2, MODEL), layouts(hybrid, 8, MODEL)
    total, largest = chunks_read(old, new)
    assert total.tolist() == [2 * P + 12 * P // 2] * 8
    assert largest.tolist() == [2 * LARGE] * 8
    assert chunks_read(layouts("generic", 1, MODEL), new).largest.tolist() == [4 * LARGE] * 8


@pytest.mark.parametrize("sharding", ["fsdp", "generic"])
def test_the_same_job_reads_only_its_own_ranges(sharding):
    data = scenario(BLOCKS, 8, sharding=sharding, parallel={"tensor": 2})
    outcome = simulate(zsim.load(data))
    own = bytes_read(outcome.checkpoint_format, outcome.checkpoint_format.of(outcome.layouts))
    assert (chunks_read(outcome.layouts, outcome.layouts).total == own).all()


@pytest.mark.parametrize("way", ["host", "in-place"])
def test_zero_redundancy_optimizer_copies_its_state_twice(way):
    """On two ranks each owns half, with two fp32 moments."""
    outcome = run("torch-zero", ranks=2, resume=way)
    assert above_rest(outcome, "resume") == 4 * P
    assert host(outcome, "resume") == 2 * 12 * P
    assert copied(outcome, "resume", "copy to device") == [4 * P + 2 * 4 * P]


def test_one_pool_of_memory_needs_no_copy_of_what_was_loaded():
    outcome = run("torch-zero", ranks=2, cluster={"device": "cpu"}, resume="host")
    assert above_rest(outcome, "resume") == 12 * P - 4 * P  # The file, less its own moments.


def test_offloaded_moments_are_the_loaded_ones():
    """The host has the master, its gradient and a 16-bit staging copy, and loads its own files."""
    outcome = run(deepspeed(2, **OFFLOAD), resume="host")
    assert host(outcome, "resume") == 10 * P + 12 * P + W * 2 * P


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_running_job_builds_new_moments_beside_the_old(stage):
    """The Trainer's load_best_model_at_end. An export follows, with one set of moments."""
    sharding = deepspeed(stage, stage3_gather_16bit_weights_on_model_save=True)
    new, running = (run(sharding, resume=way, export="gather") for way in ("host", "in-place"))
    assert (above_rest(new, "resume"), above_rest(running, "resume")) == (0, 8 * P // W)
    assert host(new, "resume") == host(running, "resume")
    assert device(new, "export") == device(running, "export")


@pytest.mark.parametrize(("framework", "copies"), [("fsdp", 0), ("fsdp1", 1)])
def test_only_fsdp1_makes_new_moments_when_a_running_job_loads_one_file(framework, copies):
    new, running = (run(framework, mode="consolidated", resume=w) for w in ("host", "in-place"))
    assert device(running, "resume") - device(new, "resume") == copies * 8 * P // W


def test_every_rank_of_stage_two_copies_the_frozen_weights():
    """Rank 0 also has one storage of its file on the host. It writes the frozen weights twice."""
    outcome = run(deepspeed(2), TUNED)
    assert host(outcome, "save") == W * 2 * LARGE + 2 * LARGE
    assert copied(outcome, "save", "write") == [2 * P + 2 * LARGE, 12 * 2 * SMALL // W]
    assert sum(copied(outcome, "save", "copy to host")) == sum(copied(outcome, "save", "write"))


def test_frozen_shards_that_are_on_the_host_are_not_copied():
    kept = {"offload_param": {"device": "cpu"}, **OFFLOAD}
    outcome = run(deepspeed(3, **kept), TUNED)
    assert host(outcome, "save") == host(run(deepspeed(3, **kept), TUNED, **NO_FROZEN), "save")


@pytest.mark.parametrize("stage", [1, 2])
@pytest.mark.parametrize("ranks", [1, 4])
def test_an_offloaded_partition_is_first_cloned_on_the_device(stage, ranks):
    assert device(run(deepspeed(stage, **OFFLOAD), ranks=ranks), "init") == 2 * P + 2 * P // ranks


@pytest.mark.parametrize(
    ("memory", "warned"), [("24 GiB", True), ("48 GiB", False), ("12 GiB", False)]
)
def test_older_releases_are_named_where_the_clone_decides(memory, warned):
    outcome = run(deepspeed(2, **OFFLOAD), "qwen2.5-7b", 1, {"device": {"memory": memory}})
    assert device(outcome, "init") == pytest.approx(4 * QWEN_7B)
    assert any("before 0.18.3" in warning for warning in outcome.warnings) == warned


@pytest.mark.parametrize(("memory", "copies"), [("24 GiB", 2), ("48 GiB", 0)])
def test_a_device_without_room_has_its_group_flattened_on_the_host(memory, copies):
    outcome = run(deepspeed(2), "qwen2.5-7b", 8, {"device": {"memory": memory}})
    assert host(outcome, "init") == pytest.approx(8 * copies * 2 * QWEN_7B)


def test_the_trainers_gather_lengthens_each_save():
    sharding = deepspeed(3, stage3_gather_16bit_weights_on_model_save=True)
    plain, gathering = (run(sharding, TUNED, gather_on_save=on) for on in (False, True))
    assert copied(gathering, "save", "write") == [2 * P, *copied(plain, "save", "write")]
    assert gathering.stall.total > plain.stall.total
    assert above_rest(gathering, "save") == 2 * LARGE
    skipped, plain = run(deepspeed(3), gather_on_save=True), run(deepspeed(3))
    assert copied(skipped, "save", "write") == pytest.approx(copied(plain, "save", "write"))
    adapters = run(deepspeed(3), TUNED, gather_on_save=True, **NO_FROZEN)
    assert copied(adapters, "save", "write")[0] == 2 * 2 * SMALL


@pytest.mark.parametrize(("excluded", "written"), [(False, 2 * P), (True, P)])
def test_below_stage_three_every_rank_clones_the_weights_for_the_trainer(excluded, written):
    outcome = run(deepspeed(1), TUNED, gather_on_save=True, exclude_frozen_parameters=excluded)
    assert host(outcome, "save") == W * 2 * P
    assert [copied(outcome, "save", "write", rank)[0] for rank in (0, 1)] == [written, 0]


def test_seventy_billion_under_fsdp1_with_offload():
    """torchtune #1092: killed in its save on a host of 1 TB."""
    sharding = {"framework": "fsdp1", "options": {"cpu_offload": True}}
    outcome = run(sharding, "llama-3-70b", 8, training={"precision": "bf16-true"})
    assert round(host(outcome, "save") / GIB) == pytest.approx(985, abs=1)


@pytest.mark.parametrize(
    ("pinned", "size"), [(True, 2**22 + 4 * 2**21), (False, LARGE + 2 * SMALL)]
)
def test_fsdp2_pins_each_shard_and_keeps_the_gradients_blocks(pinned, size):
    """A shard has as many bytes as its tensor has elements. Nothing is left to copy in a save."""
    sharding = {"framework": "fsdp", "options": {"offload_policy": "cpu", "pin_memory": pinned}}
    outcome = run(sharding, TUNED)
    moments = 8 * 2 * SMALL
    assert host(outcome, "save") == W * size + moments
    assert host(outcome, "backward") == W * size + moments + (0 if pinned else 4 * 2 * SMALL)


@pytest.mark.parametrize(
    ("sharding", "weights", "buffer"),
    [
        ("fsdp", 4 * P, 0),
        ("fsdp1", 4 * P, 4 * P),
        (deepspeed(3), 2 * P, 0),
        ({"framework": "generic", "stage": 3}, 2 * P, 0),
    ],
)
def test_a_plain_state_dict_fills_every_device(sharding, weights, buffer):
    outcome = run(sharding, export="every-device")
    assert above_rest(outcome, "export") == weights + buffer
    assert host(outcome, "export") == weights // 2
    assert [copied(outcome, "export", "write", rank) for rank in (0, 1)] == [[weights], [0]]


def test_a_plain_state_dict_in_a_pipeline_is_the_stages_own():
    training = {"sequence_length": 16, "accumulation": 4}
    data = scenario(BLOCKS, 4, sharding="fsdp", parallel={"pipeline": 2}, training=training)
    outcome = simulate(zsim.load(data | {"checkpoint": {"export": "every-device"}}))
    last_stage = 4 * (12_432 + 16) // 2
    assert above_rest(outcome, "export") == last_stage
    assert host(outcome, "export") == last_stage + 4 * 64 * 16


@pytest.mark.parametrize("sharding", ["ddp", "torch-zero", "megatron", "generic", deepspeed(2)])
def test_whole_weights_have_nothing_to_gather_onto_devices(sharding):
    with pytest.raises(zsim.ScenarioError, match=r"checkpoint.export.*not sharded"):
        run(sharding, export="every-device")


def sequence(outcome, phase, rank=0):
    """Return the name and bytes of each transfer in a phase, checking that none overlap."""
    cohort = outcome.run.cohorts[outcome.run.cohort_of_rank[rank]]
    passes = cohort.passes_in((phase,), 0 if phase == "init" else outcome.steady_step)
    spans = [span for index in passes for span in cohort.traces[index].spans]
    assert all(one.end <= other.start for one, other in pairwise(spans))
    sizes = ((span.operation.name, getattr(span.operation, "bytes", 0)) for span in spans)
    sizes = ((name, int(size if np.isscalar(size) else size[rank])) for name, size in sizes)
    return [(name, size) for name, size in sizes if size > 8]


@pytest.mark.parametrize(
    ("start", "first", "second"),
    [
        ("every-device", [("read", 4), ("copy to device", 4)], [("copy to device", 4)]),
        ("every-rank", [("read", 4), ("copy to device", 1)], [("copy to device", 1)]),
        (
            "one-rank",
            [("read", 4), ("copy to device", 4), ("loaded model", 4)],
            [("loaded model", 4)],
        ),
    ],
)
def test_what_moves_at_start_up(start, first, second):
    """Sizes are bytes per parameter. A node reads the files once."""
    outcome = run("fsdp", start=start)
    for rank, expected in enumerate((first, second)):
        assert sequence(outcome, "init", rank) == [(name, n * P) for name, n in expected]


@pytest.mark.parametrize(("framework", "held"), [("fsdp", P + 4 * LARGE), ("generic", 0)])
def test_only_sharded_weights_need_a_buffer_to_be_broadcast(framework, held):
    size = device(run(framework, start="one-rank"), "init")
    assert size == (held or device(run(framework), "init"))


@pytest.mark.parametrize(
    ("sharding", "settings", "phase", "expected"),
    [
        ("ddp", {}, "save", [("copy to host", 12), ("write", 12)]),
        ("ddp", {"resume": "host"}, "resume", [("read", 12), ("copy to device", 12)]),
        ("fsdp", {}, "save", [("copy to host", 3), ("write", 3)]),
        ("fsdp", {"resume": "host"}, "resume", [("read", 3), ("copy to device", 3)]),
        ("fsdp", {"export": "offline"}, "export", [("read", 12), ("write", 4)]),
        (deepspeed(2), {"export": "offline"}, "export", [("read", 4), ("write", 4)]),
        *(
            ("fsdp", {"export": way}, "export", [("state", 4), ("copy to host", 4), ("write", 4)])
            for way in ("gather", "every-device")
        ),
        (
            "fsdp",
            {"mode": "consolidated", "save_in_turns": False},
            "save",
            [("state", 4), ("copy to host", 4), ("state", 8), ("copy to host", 8), ("write", 12)],
        ),
        (
            deepspeed(1),
            {"gather_on_save": True},
            "save",
            [("copy to host", 2), ("write", 2)] * 2 + [("copy to host", 3), ("write", 3)],
        ),
    ],
)
def test_what_rank_zero_moves(sharding, settings, phase, expected):
    """Sizes are bytes per parameter."""
    assert sequence(run(sharding, **settings), phase) == [(name, n * P) for name, n in expected]


def test_consolidation_broadcasts_each_other_shard_before_it_writes():
    """The three tensors have an owner each, and the fourth rank none."""
    shards = [("optimizer shard", 8 * SMALL)] * 2
    written = [("copy to host", 12 * P), ("write", 12 * P)]
    assert sequence(run("torch-zero"), "save") == shards + written


def test_one_rank_that_saves_alone_has_one_tensor_on_its_host():
    assert host(run("ddp"), "save") == 4 * LARGE


def test_zero_to_fp32_holds_at_least_its_largest_tensor():
    outcome = run(deepspeed(3), inventory(2 * 10**9, 10**9), export="offline")
    assert host(outcome, "export") == 4 * 2 * 10**9


def test_moments_that_were_loaded_onto_the_device_stay_there():
    assert device(run("ddp", resume="device", export="gather"), "export") == (4 + 4 + 8) * P


def test_only_shards_on_a_device_are_copied_to_the_host_after_a_broadcast():
    """Nearly all of the model is frozen, so the file of weights is the larger one."""
    outcome = run("generic", inventory(LARGE, 4, frozen=[0]), mode="consolidated", resume="host")
    assert host(outcome, "resume") == 2 * (LARGE + 4)


@pytest.mark.parametrize(("framework", "tables"), [("ddp", 1), ("fsdp", 2)])
def test_gathering_writes_a_tied_weight_under_each_name(framework, tables):
    outcome = run(framework, BLOCKS | {"tied_embeddings": True}, mode="consolidated")
    files = outcome.checkpoint_format.of(outcome.layouts).files
    assert files.weights.sum() == 4 * (12_432 + (tables - 2) * 64 * 16)


@pytest.mark.parametrize("mode", ["consolidated", "sharded"])
def test_quantized_weights_are_saved_with_their_scales(mode):
    """bitsandbytes keeps an fp32 scale for each row of an 8-bit matrix."""

    def frozen_bytes(**dtype):
        model = {"source": BLOCKS, "lora": {"rank": 2}, **dtype}
        outcome = run("ddp", model, training={"precision": "bf16-true"}, mode=mode)
        return outcome.checkpoint_format.of(outcome.layouts).files.frozen.sum()

    elements, rows = 4 * (4 * 16 * 16 + 3 * 16 * 32), 4 * (4 * 16 + 2 * 32 + 16)
    assert frozen_bytes(frozen_dtype="int8") == frozen_bytes() - elements + 4 * rows


def test_a_dense_model_has_no_expert_degrees():
    data = scenario(BLOCKS, 4, sharding="megatron", parallel={"tensor": 2})
    degrees = zsim.checkpoint(data, resume_on=2)["reshard"]["parallel"]
    assert (degrees["tensor"], degrees["expert_tensor"]) == (2, 1)


def test_a_chunk_of_state_is_as_wide_as_the_master_copy():
    """The weights and the moments take two bytes an element, and the master four."""
    precision = {"parameter": "bf16", "gradient": "bf16", "master": "fp32", "moments": "bf16"}
    old, new = (
        layouts_of(zsim.load(scenario(MODEL, ranks, training={"precision": precision})))
        for ranks in (1, 2)
    )
    assert chunks_read(old, new).largest.max() == 4 * LARGE


def test_an_export_gathers_whole_tensors_over_the_tensor_and_expert_axes():
    """Each of four blocks has four experts. The dense model's largest module is its embedding."""
    model = BLOCKS | {"experts": 4, "experts_per_token": 2}
    data = scenario(model, 2, sharding="fsdp", parallel={"expert": 2})
    outcome = simulate(zsim.load(data | {"checkpoint": {"export": "gather"}}))
    experts = 4 * 4 * 3 * 16 * 32
    assert copied(outcome, "export", "state")[-1] == 4 * experts
    data = scenario(BLOCKS, 2, sharding="fsdp", parallel={"tensor": 2})
    outcome = simulate(zsim.load(data | {"checkpoint": {"export": "gather"}}))
    assert above_rest(outcome, "export") == 4 * 64 * 16
