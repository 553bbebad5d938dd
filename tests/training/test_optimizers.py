"""8-bit Adam, paging and Adafactor. Sizes were measured with bitsandbytes and transformers."""

import numpy as np
import pytest
from support import inventory, layout_of, scenario

import zsim
from zsim.verification import update_rules


def simulate(model, optimizer, ranks=1, sharding="ddp", precision="bf16-true"):
    sections = {"optimizer": optimizer, "sharding": sharding, "training": {"precision": precision}}
    return zsim.simulate(scenario(model, ranks, **sections))


def in_update(result, space, *categories):
    rows = result.memory.query("rank == 0 and phase == 'update' and space == @space")
    return rows[rows.category.isin(categories)].bytes.sum()


@pytest.mark.parametrize(
    ("shape", "measured"), [((1024, 4096), 8_519_680), ((4096,), 8_320), ((4095,), 32_760)]
)
def test_eight_bit_moments(shape, measured):
    assert simulate(inventory(shape), "adamw-8bit").ranks.moment_bytes[0] == measured


def test_an_embedding_keeps_fp32_moments_and_an_untied_head_does_not():
    rows = [{"name": f"{name}.weight", "shape": [1024, 4096]} for name in ("embed", "lm_head")]
    moments = simulate({"params": rows}, "adamw-8bit").ranks.moment_bytes[0]
    assert moments == 8 * 1024 * 4096 + 8_519_680


def test_the_smallest_size_applies_to_what_the_optimizer_is_given():
    vectors = inventory(*[4096] * 4)
    flat = {"framework": "deepspeed", "options": {"zero_optimization": {"stage": 1}}}
    assert simulate(vectors, "adamw-8bit", 4, "fsdp").ranks.moment_bytes[0] == 4 * 8 * 1024
    assert simulate(vectors, "adamw-8bit", 4, flat, "fp32").ranks.moment_bytes[0] == 8_320


@pytest.mark.parametrize(
    ("name", "paged", "resident"),
    [("adamw-8bit", 2 * 2**20, 8 * 2**12 + 8_320), ("adamw", 8 * 2**20, 8 * 4096)],
)
def test_paged_moments_of_large_tensors_leave_the_device(name, paged, resident):
    result = simulate(inventory((1024, 1024), 4096), {"name": name, "paged": True})
    assert in_update(result, "host", "first moment", "second moment") == paged
    assert in_update(result, "device", "first moment", "second moment") == resident
    assert any("are paged" in gap["reason"] for gap in result.gaps)


def test_only_adam_is_paged():
    with pytest.raises(zsim.ScenarioError, match="can be paged"):
        simulate(inventory(8), {"name": "sgd", "paged": True})


@pytest.mark.parametrize(("precision", "temporaries"), [("bf16-true", 16), ("fp32", 8)])
def test_adafactor_keeps_rows_and_columns_and_widens_one_tensor_at_a_time(precision, temporaries):
    result = simulate(inventory((300, 200), (3, 50, 20), 70), "adafactor", precision=precision)
    assert result.ranks.moment_bytes[0] == 4 * (500 + 3 * 70 + 70)
    assert in_update(result, "device", "temporary") == temporaries * 300 * 200


def test_adafactor_on_rows_keeps_every_column():
    result = simulate(inventory((300, 200)), "adafactor", 4, "fsdp")
    assert result.ranks.moment_bytes[0] == 4 * (75 + 200)
    assert "factors" in set(result.collectives.name)


@pytest.mark.parametrize(
    "sharding",
    [
        {"framework": "deepspeed", "options": {"zero_optimization": {"stage": 2}}},
        {"framework": "generic", "partition": "slice"},
        "fsdp1",
        "megatron",
    ],
)
def test_adafactor_on_flat_pieces_factors_nothing_warns_and_is_not_proved(sharding):
    job = scenario(inventory((256, 256)), sharding=sharding, optimizer="adafactor")
    result = zsim.simulate(job)
    assert result.ranks.moment_bytes[0] == 4 * 256 * 256 // 4
    assert any(
        "trains differently" in warning for warning in result.to_dict(advice=False)["warnings"]
    )
    with pytest.raises(zsim.ScenarioError, match="whole tensors only"):
        zsim.verify(job)


def test_a_save_has_the_bytes_that_the_ranks_hold():
    for name in ("adafactor", "adamw-8bit"):
        job = scenario(inventory((300, 200), 70), sharding="torch-zero", optimizer=name)
        held = zsim.simulate(job).ranks.moment_bytes.sum()
        assert sum(zsim.checkpoint(job)["files"]["optimizer_bytes"]) == held


def test_verify_says_that_it_leaves_the_rounding_out():
    proof = zsim.verify(scenario(optimizer="adamw-8bit"))
    assert proof["passed"]
    assert ["8 bits" in what for what in proof["not_checked"]] == [True]


@pytest.mark.parametrize("shape", [(5,), (4, 3), (2, 4, 3)])
def test_adafactors_arithmetic_is_that_of_transformers(shape):
    torch = pytest.importorskip("torch")
    real = pytest.importorskip("transformers.optimization").Adafactor
    (group,) = layout_of(scenario(inventory(shape), 1, optimizer="adafactor")).job.groups
    rng = np.random.default_rng(0)
    weights = rng.normal(size=shape).ravel()
    parameter = torch.nn.Parameter(torch.tensor(weights.reshape(shape)))
    trainers = {"scale_parameter": False, "relative_step": False}
    optimizer = real([parameter], lr=group.lr, weight_decay=group.weight_decay, **trainers)
    moments = np.zeros((2, weights.size))
    for step in np.arange(1.0, 5):
        gradient = step * rng.normal(size=shape)
        parameter.grad = torch.tensor(gradient)
        optimizer.step()
        change, moments = update_rules.adafactor(
            group, weights, gradient.ravel(), moments, step, shape
        )
        weights = weights - group.lr * change
    np.testing.assert_allclose(weights, parameter.detach().numpy().ravel(), rtol=1e-12)
