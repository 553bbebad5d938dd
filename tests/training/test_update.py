"""The optimizer's step, against counts of the bytes that PyTorch's update rules touch."""

import numpy as np
import pytest
from support import inventory, scenario, written

from zsim.program.operations import Allocate, Collective, Compute

BANDWIDTH, FLOPS, LAUNCH = 1e12, 1e14, 1e-5
DEVICE = {"preset": "h100-80gb", "memory_bandwidth": "1000 GB/s", "memory_efficiency": 1}
DEVICE |= {"peak_flops": FLOPS, "matmul_efficiency": 1, "launch_seconds": 0}
ADAM_BYTES = 4 * (4 + 3)  # In fp32 it reads weight, gradient and two moments, and writes three.
SMALL = {"layers": 4, "hidden": 64, "heads": 4, "vocab": 128}
EXPERTS = SMALL | {"experts": 4, "experts_per_token": 2}
CLIPPED = {"clip_norm": 1.0}
ROWS = {"stage": 1, "partition": "rows"}


def job(model, optimizer="adamw", sharding=None, ranks=2, precision="fp32", cluster=(), **more):
    training = {"precision": precision, "sequence_length": 8, "accumulation": 2}
    sections = {"optimizer": optimizer, "sharding": sharding or {"stage": 0}, "training": training}
    return scenario(model, ranks, {"device": DEVICE, **dict(cluster)}, **sections, **more)


def deepspeed(stage, **zero):
    return {"framework": "deepspeed", "options": {"zero_optimization": {"stage": stage, **zero}}}


def operations(data, kind, step=1):
    """Return the first pipeline rank's operations of one kind, up to the end of a step."""
    passes = [p for p in written(data)[1] if p.step <= step and not p.pipeline_rank]
    return [op for p in passes for op in p.operations if isinstance(op, kind)]


def by_rank(data, values):
    return (np.zeros(data["cluster"]["ranks"]) + sum(values)).tolist()


def allocated(data, name, space="device", step=1):
    found = operations(data, Allocate, step)
    return by_rank(data, (a.bytes for a in found if (a.name, a.space) == (name, space)))


def temporaries(*arguments, **options):
    return allocated(job(*arguments, **options), "update temporaries")


def seconds(data, name="update"):
    found = by_rank(data, (op.seconds for op in operations(data, Compute) if op.name == name))
    return pytest.approx(found, rel=1e-9, abs=0)


def agreements(data):
    """Return the name and the number of ranks of each all-reduce of one fp32 number."""
    found = operations(data, Collective)
    return [(op.name, op.group.size) for op in found if (op.op, op.bytes) == ("all_reduce", 4)]


@pytest.mark.parametrize(
    ("precision", "width"), [("fp32", 4), ("bf16-master", 4), ("bf16-true", 2)]
)
def test_foreach_holds_the_square_root_of_every_second_moment_at_once(precision, width):
    model, foreach = inventory(6000, 1000, 3000), {"implementation": "foreach"}
    assert temporaries(model, foreach, precision=precision) == [10_000 * width] * 2
    assert temporaries(model, foreach, ROWS, precision=precision) == [5000 * width] * 2


def test_foreach_takes_one_group_at_a_time():
    optimizer = {"implementation": "foreach", "groups": "decay"}
    assert temporaries(inventory((60, 100), 1000), optimizer) == [6000 * 4] * 2


@pytest.mark.parametrize(
    "optimizer",
    [
        {"implementation": "fused"},
        {"name": "sgd-momentum", "implementation": "foreach"},
        {"name": "sgd-momentum", "implementation": "for-loop"},
        {"name": "adamw-8bit", "implementation": "foreach"},
        {"paged": True, "implementation": "foreach"},
    ],
    ids=str,
)
def test_an_update_in_place_has_no_temporaries(optimizer):
    assert temporaries(inventory(200_000), optimizer) == [0, 0]


def test_the_for_loop_holds_two_temporaries_and_the_last_tensors_denominator():
    model, optimizer = inventory(3000, 6000, 1000), {"implementation": "for-loop"}
    assert temporaries(model, optimizer) == [(3000 + 2 * 6000) * 4] * 2
    dealt = {"stage": 1, "partition": "round-robin"}
    assert temporaries(model, optimizer, dealt) == [2 * 3000 * 4, 2 * 6000 * 4]
    assert temporaries(model, optimizer, deepspeed(1)) == [2 * 5000 * 4] * 2  # One flat vector.


def test_fsdp1_gives_the_optimizer_one_flat_parameter_at_a_time():
    names = ("layers.0.weight", "layers.1.weight", "layers.2.weight")
    rows = [{"name": n, "shape": [s]} for n, s in zip(names, (3000, 6000, 1000), strict=True)]
    sharding = {"framework": "fsdp1", "options": {"use_orig_params": False}}
    found = temporaries({"params": rows}, {"implementation": "for-loop"}, sharding)
    assert found == [(1500 + 2 * 3000) * 4] * 2
    assert temporaries({"params": rows}, "adafactor", sharding) == [2 * 3000 * 4] * 2


@pytest.mark.parametrize(
    ("precision", "copies"), [("fp32", 2), ("bf16-master", 2), ("bf16-true", 4)]
)
def test_adafactor_holds_fp32_copies_of_the_largest_tensor(precision, copies):
    found = temporaries(inventory((60, 100), (10, 100)), "adafactor", precision=precision)
    assert found == [6000 * 4 * copies] * 2


def test_adafactor_on_a_flat_vector_holds_copies_of_all_of_it():
    assert temporaries(inventory((60, 100), (10, 100)), "adafactor", deepspeed(1)) == [3500 * 8] * 2


def test_adafactor_on_rows_sums_each_matrixs_columns_and_two_numbers():
    def sums(sharding):
        data = job(inventory((60, 100), (10, 30), 50), "adafactor", sharding)
        return [(c.bytes, c.calls) for c in operations(data, Collective) if c.name == "factors"]

    assert sums(ROWS) == [((100 + 2 + 30 + 2) * 4, 2 * 3)]
    assert sums({"stage": 1, "partition": "greedy"}) == []


def test_the_state_is_created_once_and_paged_moments_lie_on_the_host():
    model = inventory(200_000, 1000)
    data = job(model, sharding=ROWS, precision="bf16-master")
    for name in ("master copy", "first moment", "second moment"):
        assert allocated(data, name, step=3) == [100_500 * 4] * 2
    assert allocated(job(model), "master copy") == [0, 0]
    assert allocated(job(model, sharding=deepspeed(3)), "master copy") == [0, 0]
    paged = job(model, {"paged": True})  # bitsandbytes pages tensors of 100,000 elements or more.
    assert allocated(paged, "paged first moment", "host") == [200_000 * 4] * 2
    assert allocated(paged, "first moment") == [1000 * 4] * 2
    dealt = job(model, {"paged": True}, {"stage": 1, "partition": "round-robin"})
    assert allocated(dealt, "paged first moment", "host") == [200_000 * 4, 0]


def test_a_fused_update_streams_each_owners_share_of_every_group():
    sharding = {"stage": 1, "partition": "round-robin"}
    shares = np.array([6000, 1000]) * ADAM_BYTES / BANDWIDTH
    assert seconds(job(inventory(6000, 1000), sharding=sharding)) == shares.tolist()
    grouped = job(inventory((60, 100), 1000), {"groups": "decay"})
    assert seconds(grouped) == [shares.sum()] * 2


def test_bitsandbytes_launches_a_kernel_for_each_tensor():
    cluster = {"device": DEVICE | {"launch_seconds": LAUNCH}}
    data = job(inventory(6000, 5000, 9000), "adamw-8bit", cluster=cluster)
    assert seconds(data) == [20_000 * (4 + 2 * (4 + 1 + 1)) / BANDWIDTH + 3 * LAUNCH] * 2


@pytest.mark.parametrize(
    ("ranks", "per_node", "nodes"), [(1, 8, 1), (4, 8, 1), (8, 8, 1), (8, 2, 4)]
)
def test_the_ranks_of_a_node_share_its_host_memorys_bandwidth(ranks, per_node, nodes):
    """However many ranks divide it, a node's part of the state crosses one memory bus."""
    sharding = deepspeed(2, offload_optimizer={"device": "cpu"})
    cluster = {"host_bandwidth": "50 GB/s", "ranks_per_node": per_node}
    data = job(inventory(8 * 10**8), "adamw", sharding, ranks, cluster=cluster)
    assert seconds(data, "update on the CPU") == [8e8 / nodes * ADAM_BYTES / 50e9] * ranks


def test_deepspeed_3_updates_each_element_once_across_its_sub_groups():
    data = job(inventory(6000, 4000, 2000), sharding=deepspeed(3, sub_group_size=1000))
    assert seconds(data) == [6000 * ADAM_BYTES / BANDWIDTH] * 2
    assert allocated(data, "first moment", step=3) == [6000 * 4] * 2


def test_muons_owner_runs_newton_schulz_on_three_bf16_matrices():
    rows = [{"name": f"layers.{i}.weight", "shape": [64, n]} for i, n in enumerate((256, 128))]
    arguments = {"params": rows}, "muon", {"stage": 1, "partition": "round-robin"}
    columns = np.array([256, 128])
    assert temporaries(*arguments) == (3 * 2 * 64 * columns).tolist()
    # So small a matrix waits for the CPU: three kernels normalize it, each of five iterations has
    # three products and two sums, and four more update it.
    launches = (3 + 5 * 5 + 4) * LAUNCH
    cluster = {"device": DEVICE | {"dispatch_seconds": LAUNCH}}
    streamed = 64 * columns * 4 * (3 + 2)
    assert seconds(job(*arguments, cluster=cluster)) == (streamed / BANDWIDTH + launches).tolist()


def test_muon_on_a_large_matrix_takes_about_the_time_of_its_products():
    short, long = 8192, 16384
    # Each of five iterations computes A = X X', A A, and the product of their mix with X.
    products = 5 * 2 * (2 * short * long * short + short**3) / FLOPS
    model = {"params": [{"name": "layers.0.weight", "shape": [short, long]}]}
    assert products < seconds(job(model, "muon", ranks=1)).expected[0] < 1.15 * products


def test_lamb_streams_half_before_its_trust_ratios_and_half_after():
    model, whole = inventory((60, 100)), 6000 * ADAM_BYTES / BANDWIDTH
    assert seconds(job(model, "lamb")) == [whole] * 2
    for name in ("update direction", "update"):
        assert seconds(job(model, "lamb", ROWS), name) == [whole / 2 / 2] * 2


@pytest.mark.parametrize(("sharding", "elements"), [({"stage": 0}, 6000), (ROWS, 3000)])
def test_clipping_reads_the_gradient_twice_and_writes_it_once(sharding, elements):
    model, expected = inventory(6000), [3 * 2 * elements / BANDWIDTH] * 2
    for optimizer, precision in [(CLIPPED, "bf16-master"), ("adamw", "fp16-master")]:
        assert seconds(job(model, optimizer, sharding, 2, precision), "gradient norm") == expected
    assert seconds(job(model, sharding=sharding), "gradient norm") == [0, 0]


def test_an_owner_that_was_sent_the_whole_gradient_clips_all_of_it():
    data = job(inventory(6000), CLIPPED, ROWS | {"options": {"gradient_sync": "all-reduce"}})
    assert seconds(data, "gradient norm") == [3 * 4 * 6000 / BANDWIDTH] * 2
    assert agreements(data) == []


NORM, OVERFLOW = "gradient norm", "overflow"
MEGATRON = {"framework": "megatron", "stage": 0}
DISTRIBUTED = {"framework": "megatron", "stage": 1}


@pytest.mark.parametrize(
    ("optimizer", "precision", "sharding", "parallel", "expected"),
    [
        (CLIPPED, "fp16-master", {"stage": 0}, {}, []),
        ("adamw", "bf16-master", ROWS, {}, []),
        (CLIPPED, "bf16-master", ROWS, {}, [(NORM, 8)]),
        ("adamw", "fp16-master", ROWS, {}, [(OVERFLOW, 8)]),
        (CLIPPED, "fp16-master", ROWS | {"shard_group": 4}, {}, [(OVERFLOW, 4), (NORM, 4)]),
        (CLIPPED, "bf16-master", ROWS, {"tensor": 2}, [(NORM, 4), (NORM, 2)]),
        (CLIPPED, "bf16-master", {"stage": 0}, {"tensor": 2, "pipeline": 2}, [(NORM, 4)]),
        ("adamw", "fp16-master", {"stage": 0}, {"tensor": 2}, [(OVERFLOW, 2)]),
        ("adamw", "bf16-master", {"stage": 0}, {"tensor": 2}, []),
        ("adamw", "bf16-master", MEGATRON, {"tensor": 2}, [(NORM, 2)]),
        ("adamw", "bf16-master", DISTRIBUTED, {"tensor": 2}, [(NORM, 8)]),
    ],
    ids=str,
)
def test_the_ranks_that_hold_one_copy_of_the_gradient_agree_on_it(
    optimizer, precision, sharding, parallel, expected
):
    data = job(SMALL, optimizer, sharding, 8, precision, parallel=parallel)
    assert [each for each in agreements(data) if each[0] in (NORM, OVERFLOW)] == expected


@pytest.mark.parametrize(
    ("parallel", "dense", "experts"),
    [
        ({"pipeline": 2, "expert": 4}, 2, 2 * 4),
        ({"tensor": 2, "expert": 2, "expert_tensor": 1}, 2, 2),
        ({"tensor": 4, "expert_tensor": 2}, 4, 2),
    ],
    ids=str,
)
def test_the_experts_norm_is_summed_over_their_own_grid(parallel, dense, experts):
    data = job(EXPERTS, CLIPPED, MEGATRON, 8, "bf16-master", parallel=parallel)
    sums = [op for op in operations(data, Collective) if op.name.endswith(NORM)]
    found = [(op.group.size, {t.is_expert for t in op.tensors}) for op in sums]
    assert found == [(dense, {False}), (experts, {True})]


def test_dealing_small_matrices_saves_what_modded_nanogpt_measured():
    """Its records of 2024-10-14 and 10-17 differ by 25 ms a step on 8 H100s."""
    model = {"layers": 12, "hidden": 768, "heads": 6, "vocab": 50304}
    data = {"model": model, "cluster": {"ranks": 8, "device": "h100-80gb"}, "optimizer": "muon"}
    data["training"] = {"steps": 2}

    def slowest(sharding):
        return max(seconds(data | {"sharding": sharding}).expected)

    saved = slowest({"stage": 0}) - slowest({"stage": 1, "partition": "sorted-round-robin"})
    assert saved == pytest.approx(0.025, rel=0.25)
