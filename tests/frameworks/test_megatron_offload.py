"""Megatron's offloaded optimizer, against counts by hand. Its recording is with the saves'."""

import pytest
from support import SMALL_MODEL, inventory, scenario

import zsim

N = 3 * 2**20
"""Each of four matrices, so that each of two ranks owns two."""
PCIE, HOST = 20e9, 50e9


def job(model=None, ranks=2, **options):
    cluster = {
        "device": {"preset": "h100-sxm", "pcie_bandwidth": "20 GB/s"},
        "host_bandwidth": "50 GB/s",
    }
    return scenario(
        model or inventory(*[(3, 2**20)] * 4),
        ranks,
        cluster | {"ranks_per_node": ranks},
        sharding={"framework": "megatron", "options": {"optimizer_cpu_offload": True} | options},
    )


def in_update(result, space):
    rows = result.memory
    rows = rows[(rows["rank"] == 0) & (rows.phase == "update") & (rows.space == space)]
    return dict(zip(rows.category, rows.bytes, strict=True))


def seconds(result, name):
    rows = result.timeline
    rows = rows[(rows["rank"] == 0) & (rows.step == 2) & (rows.name == name)]
    return (rows.end - rows.start).sum()


@pytest.mark.parametrize(("fraction", "pieces"), [(0, 0), (0.01, 1), (0.5, 1), (0.51, 2), (1, 2)])
def test_a_rank_offloads_whole_pieces_until_it_has_the_fraction(fraction, pieces):
    result = zsim.simulate(job(optimizer_offload_fraction=fraction))
    for space, count in (("host", pieces), ("device", 2 - pieces)):
        held = in_update(result, space)
        for category in ("master", "first moment", "second moment"):
            assert held.get(category, 0) == 4 * N * count


@pytest.mark.parametrize(
    ("options", "blocks"),
    [({}, 2), ({"pin_cpu_grads": False}, 0), ({"use_precision_aware_optimizer": False}, 4)],
)
def test_pinned_blocks_round_up_and_one_of_the_weights_stays_cached(options, blocks):
    mib = 2**20  # A piece is 12 MiB in fp32, and 6 MiB in bf16.
    found = in_update(zsim.simulate(job(**options)), "host")["communication"]
    assert found == blocks * (16 - 12) * mib + 8 * mib


def test_a_piece_of_a_tensor_leaves_a_cached_block_of_its_own_size():
    found = in_update(zsim.simulate(job(inventory((2, 2**20)))), "host")["communication"]
    assert found == 4 * 2**20 + 2 * 2**20


def test_the_update_copies_fp32_both_ways_and_shares_the_hosts_bandwidth():
    result = zsim.simulate(job())
    for name in ("gradients to the host", "parameters to the device"):
        assert seconds(result, name) == pytest.approx(4 * 2 * N / PCIE)
    assert seconds(result, "update on the CPU") == pytest.approx(28 * 4 * N / HOST)


def test_the_device_updates_what_stays():
    half = zsim.simulate(job(optimizer_offload_fraction=0.5))
    plain = zsim.simulate(job(optimizer_cpu_offload=False))
    assert seconds(half, "update") == pytest.approx(seconds(plain, "update") / 2, rel=0.02)
    assert seconds(half, "update on the CPU") == pytest.approx(28 * 2 * N / HOST)


def test_overlap_hides_the_gradients_copy():
    plain, overlapped = (
        zsim.simulate(job(overlap_cpu_optimizer_d2h_h2d=on)) for on in (False, True)
    )
    assert plain.step_time - overlapped.step_time == pytest.approx(4 * 2 * N / PCIE)


@pytest.mark.parametrize("fraction", [0, 0.4, 1])
def test_an_offloaded_job_verifies(fraction):
    data = job(
        SMALL_MODEL | {"experts": 4, "experts_per_token": 2}, 4, optimizer_offload_fraction=fraction
    )
    data["sharding"]["options"]["overlap_cpu_optimizer_d2h_h2d"] = True
    assert zsim.verify(data | {"parallel": {"expert": 2}})["passed"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (job(use_distributed_optimizer=False), "needs the distributed optimizer"),
        (job() | {"optimizer": "lamb"}, "needs AdamW or SGD"),
        (job() | {"optimizer": {"name": "adamw", "paged": True}}, "needs AdamW or SGD"),
        (job() | {"training": {"precision": "bf16-true"}}, "needs fp32 weights or an fp32 master"),
        (job(optimizer_offload_fraction=1.5), "optimizer_offload_fraction"),
    ],
)
def test_what_megatron_cannot_offload_is_refused(data, message):
    with pytest.raises(zsim.ScenarioError, match=message):
        zsim.simulate(data)


def test_an_option_that_needs_offload_says_so():
    result = zsim.simulate(job(optimizer_cpu_offload=False, overlap_cpu_optimizer_d2h_h2d=True))
    notes = " ".join(result.to_dict(advice=False)["notes"])
    assert "no effect without optimizer_cpu_offload" in notes


def copied(result, phase):
    rows = result.timeline
    rows = rows[(rows["rank"] == 0) & (rows.phase == phase) & rows.name.str.startswith("copy to")]
    return rows.bytes.tolist()


def test_start_up_copies_all_weights_and_a_resume_only_what_the_device_holds():
    result = zsim.simulate(job() | {"checkpoint": {"resume": "host"}})
    assert copied(result, "init") == [2 * 4 * N, 2 * 2 * N]
    assert copied(result, "resume") == [2 * 4 * N]


def test_a_resume_first_makes_a_step_on_random_gradients():
    data = job(inventory(*[(3, 2**20)] * 8), 1, optimizer_offload_fraction=7 / 8)
    data["sharding"]["options"]["grad_reduce_in_fp32"] = True
    rows = zsim.simulate(data | {"checkpoint": {"resume": "host"}}).memory
    rows = rows[(rows.phase == "resume") & (rows.space == "device")]
    assert rows[rows.category == "checkpoint"].bytes.tolist() == [2 * 8 * N + 4 * N]


def test_each_expert_is_a_piece_of_its_own_owner():
    model = {"layers": 1, "hidden": 64, "heads": 4, "vocab": 128, "ffn": 256}
    result = zsim.simulate(job(model | {"experts": 4, "experts_per_token": 2}, 4))
    rows = result.memory
    rows = rows[(rows.phase == "update") & (rows.category == "master")]
    assert set(rows.space) == {"host"}
    assert rows.bytes.tolist() == (4 * result.ranks.owned_elements).tolist()
