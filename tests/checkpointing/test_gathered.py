"""Saves that gather, and Megatron's resumes, against a recording and against counts by hand."""

import numpy as np
import pytest
from support import inventory, recording, scenario, written

import zsim
from zsim.frameworks.megatron.offload import OffloadedState
from zsim.program.operations import Collective

CASES = recording("frameworks/megatron_saves.json.gz")["cases"]
ONE_TENSOR = 4 * 2 * 352 * 128
"""The recorded model's largest tensor in fp32. zsim leaves out Megatron's passing copies of one."""
A, B, C = 2**20, 2**18, 2**19
P = A + B + C
BUCKET_EACH = {"overlap_grad_reduce": True, "bucket_size": 1}
GATHERING = ("dp_zero_gather_scatter", "fully_reshardable", "fully_reshardable_mem_efficient")


def peaks(result, phase, space, category=None):
    rows = result.memory
    rows = rows[(rows.phase == phase) & (rows.space == space)]
    rows = rows[rows.category == category] if category else rows
    return rows.groupby("rank").bytes.sum().reindex(result.ranks["rank"], fill_value=0).to_numpy()


def extra(result, phase, space):
    return peaks(result, phase, space, "checkpoint").tolist()


def megatron(mode, ranks=4, model=None, options=None, checkpoint=None, **sections):
    data = scenario(
        model or inventory(A, B, C),
        ranks,
        sharding={"framework": "megatron", "options": options or {}},
        checkpoint={"mode": mode, "resume": "host"} | (checkpoint or {}),
        **sections,
    )
    return zsim.simulate(data)


def moved(result, name):
    rows = result.timeline
    return rows[(rows["rank"] == 0) & (rows.phase == "save") & (rows.name == name)].bytes.tolist()


@pytest.fixture(scope="module", params=CASES, ids=lambda c: f"{CASES.index(c)}-{c['mode']}")
def recorded(request):
    """A recorded case and its simulation. The recording has pinned blocks at their asked size."""
    case = request.param
    parallel = {"pipeline": case["pp"], "expert": case["ep"]}
    parallel["virtual_stages"] = case["virtual_stages"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(OffloadedState, "pinning_waste", lambda _: 0)
        return case, megatron(
            case["mode"],
            case["world"],
            case["model"] | {"biases": False},
            case["options"],
            parallel=parallel,
            training={"sequence_length": 2, "accumulation": 4},
        )


def real(case, phase, space, at_end=False):
    return np.array([rank[phase][space][at_end] for rank in case["ranks"]])


@pytest.mark.parametrize("space", ["device", "host"])
def test_the_state_after_an_update_is_as_recorded(recorded, space):
    case, result = recorded
    expected = real(case, "update", space, at_end=True)
    assert peaks(result, "update", space) == pytest.approx(expected, abs=2048)


@pytest.mark.parametrize("space", ["device", "host"])
def test_start_up_peaks_as_recorded(recorded, space):
    case, result = recorded
    lacking = real(case, "init", space) - peaks(result, "init", space)
    # A weight reaches the host's master copy through three 16-bit copies.
    assert lacking.min() >= 0 and lacking.max() <= 1.5 * ONE_TENSOR + 2048


def test_a_save_peaks_on_the_device_as_recorded(recorded):
    case, result = recorded
    expected = real(case, "save", "device")
    if case["mode"] == "fully_reshardable":
        # The recording has 4b + 4b/W. NCCL's process group adds a flat copy of 4b.
        ranks = case["world"] // (case["pp"] * case["ep"])
        expected += (expected - real(case, "save", "device", True)) * ranks // (ranks + 1)
    assert peaks(result, "save", "device") == pytest.approx(expected, rel=1e-3)


def test_a_save_peaks_on_the_host_as_recorded(recorded):
    case, result = recorded
    found, expected = peaks(result, "save", "host"), real(case, "save", "host")
    if not case["options"].get("use_precision_aware_optimizer", True):
        # That optimizer writes a second master copy, and zsim's files have one.
        expected -= peaks(result, "update", "device", "first moment")
    if case["mode"].endswith("mem_efficient") and case["options"].get("bucket_size"):
        # Megatron spares the gathering rank its half of the 2P of weights, and zsim does not.
        expected[0] += result.ranks.parameter_elements[0]
    assert found == pytest.approx(expected, abs=1.25 * ONE_TENSOR)
    assert found.sum() == pytest.approx(expected.sum(), rel=0.035)


def test_a_resume_peaks_as_recorded(recorded):
    case, result = recorded
    fails = case["ranks"][0]["resume"] == "KeyError"
    assert ("KeyError" in " ".join(result.to_dict(advice=False)["warnings"])) == fails
    offloads = "optimizer_cpu_offload" in case["options"]
    margins = {"device": ONE_TENSOR / 2 if offloads else 2048, "host": 1.5 * ONE_TENSOR}
    for space, margin in () if fails else margins.items():
        expected = real(case, "resume", space)
        assert peaks(result, "resume", space) == pytest.approx(expected, abs=margin + 2048)


@pytest.mark.parametrize(("options", "b"), [({}, P), (BUCKET_EACH, A)])
@pytest.mark.parametrize(
    ("mode", "first", "others"), [*zip(GATHERING, (4 + 1, 8 + 1, 0), (1, 8 + 1, 0), strict=True)]
)
def test_a_device_holds_the_largest_bucket_and_its_own_slice(mode, first, others, options, b):
    found = extra(megatron(mode, options=options), "save", "device")
    assert found == [first * b, *[others * b] * 3]


@pytest.mark.parametrize(("mode", "gatherers"), [*zip(GATHERING, (1, 4, 1), strict=True)])
def test_a_host_that_gathers_holds_three_more_copies_of_a_bucket(mode, gatherers):
    slices = 12 * P // 4
    expected = [12 * P + 12 * P + slices] * gatherers + [slices] * (4 - gatherers)
    assert extra(megatron(mode), "save", "host") == expected


def test_one_rank_gathers_from_itself():
    result = megatron("dp_zero_gather_scatter", 1)
    assert (extra(result, "save", "host"), extra(result, "save", "device")) == ([36 * P], [8 * P])


def test_the_target_is_the_rank_that_gathers():
    result = megatron("dp_zero_gather_scatter", checkpoint={"target_rank": 2})
    assert extra(result, "save", "device") == [P, P, 5 * P, P]


@pytest.mark.parametrize(("mode", "size"), [*zip(GATHERING, (12 * P, 12 * P, 3 * P), strict=True)])
def test_what_a_gather_moves(mode, size):
    result = megatron(mode, model=inventory(P))
    calls = result.collectives
    calls = calls[calls.phase == "save"]
    assert (calls.op.tolist(), calls.bytes.tolist()) == (["all_gather"], [12 * P])
    assert moved(result, "copy to host") == [size, 2 * P]


@pytest.mark.parametrize("mode", GATHERING)
def test_only_the_distributed_optimizer_gathers(mode):
    result = megatron(mode, options={"use_distributed_optimizer": False})
    assert extra(result, "save", "device") == [0] * 4
    assert sum(extra(result, "save", "host")) == 14 * P
    assert max(extra(result, "resume", "host")) == 2 * 4 * A


@pytest.mark.parametrize(
    "precision", ["bf16-master", {"parameter": "fp32", "gradient": "fp32", "moments": "bf16"}]
)
def test_a_full_state_dict_passes_through_a_buffer_of_its_widest_tensor(precision):
    data = scenario(
        inventory(A, B, C),
        sharding={"framework": "generic", "stage": 3},
        training={"precision": precision},
        checkpoint={"mode": "consolidated"},
    )
    assert extra(zsim.simulate(data), "save", "device") == [4 * A] * 4


@pytest.mark.parametrize(
    ("gated", "optimizer", "moments"), [(True, "adamw", 8), (False, "adamw", 8), (True, "sgd", 0)]
)
def test_a_resume_allocates_adams_moments_again_and_joins_gated_weights(gated, optimizer, moments):
    model = {"layers": 4, "hidden": 64, "heads": 4, "ffn": 256, "vocab": 512, "biases": False}
    model["gated_mlp"], options = gated, {"grad_reduce_in_fp32": optimizer == "sgd"}
    result = megatron("sharded", 2, model, options, optimizer=optimizer)
    joined = 2 * 4 * 2 * 64 * 256 * gated
    expected = result.ranks.owned_elements * moments + joined
    assert extra(result, "resume", "device") == expected.tolist()
    # A new job has its 16-bit gradient buffer, and no fp32 gradients yet.
    assert set(peaks(result, "resume", "device", "gradient")) == set(
        peaks(result, "init", "device", "gradient")
    )


@pytest.mark.parametrize(("stage", "sizes"), [(1, [12 * P]), (3, [2 * P, 12 * P])])
def test_a_full_state_dict_gathers_only_what_is_sharded(stage, sizes):
    sharding = {"framework": "generic", "stage": stage}
    data = scenario(inventory(A, B, C), sharding=sharding, checkpoint={"mode": "consolidated"})
    calls = zsim.simulate(data).collectives
    assert calls[calls.phase == "save"].bytes.tolist() == sizes


def test_one_rank_needs_no_buffer_for_a_full_state_dict():
    data = scenario(inventory(A, B, C), 1, checkpoint={"mode": "consolidated"})
    assert extra(zsim.simulate(data), "save", "device") == [0]


def test_weights_are_gathered_by_module_and_state_by_tensor():
    model = {"layers": 1, "hidden": 16, "heads": 4, "vocab": 32, "biases": True}
    _, program = written(scenario(model, sharding="fsdp", checkpoint={"mode": "consolidated"}))
    calls = [op for each in program if each.phase == "save" for op in each.operations]
    # Six linear layers and three norms have a bias; the embedding and the head have none.
    assert [op.calls for op in calls if isinstance(op, Collective)] == [11, 20]


def test_frozen_weights_are_copied_to_the_host_after_a_gather():
    result = megatron("fully_reshardable", 1, inventory(A, B, frozen=[1]))
    assert moved(result, "copy to host") == [12 * A, 2 * (A + B)]


def test_a_scatter_pads_two_buckets_at_a_time_and_starts_from_the_first_rank():
    result = megatron("dp_zero_gather_scatter", 1, options=BUCKET_EACH)
    assert extra(result, "resume", "host") == [12 * P + 8 * A + 12 * P]
    calls = megatron("dp_zero_gather_scatter").collectives
    assert calls[calls.phase == "resume"].root.tolist() == [0]


@pytest.mark.parametrize(("options", "passing"), [({}, 8 + 6), (BUCKET_EACH, 12)])
def test_the_dense_and_the_experts_optimizer_resume_one_after_the_other(options, passing):
    model = {"layers": 1, "hidden": 64, "heads": 4, "ffn": 256, "vocab": 128, "gated_mlp": True}
    model |= {"experts": 4, "experts_per_token": 2}
    experts, joined = 2 * 3 * 64 * 256, 2 * 2 * 2 * 64 * 256
    dense = 2 * 128 * 64 + 4 * 64 * 64 + 3 * 64 + 4 * 64
    own, scattered = (
        megatron(mode, 4, model, options, parallel={"expert": 2})
        for mode in ("dp_reshardable", "dp_zero_gather_scatter")
    )
    # What `dp_reshardable` loaded refers to the old moments, and so keeps those of both alive.
    assert extra(own, "resume", "device") == (8 * own.ranks.owned_elements + joined).tolist()
    assert extra(scattered, "resume", "device") == [8 * experts // 2 + joined] * 4
    host = extra(scattered, "resume", "host")
    assert (host[0], host[3]) == (12 * (dense + experts) + passing * experts, 6 * experts)
