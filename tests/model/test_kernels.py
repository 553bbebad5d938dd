"""Losses, fused kernels, packed documents and fp8, against what their sources allocate."""

import pytest
from support import inventory, scenario, steady_collectives

import zsim

T, H, F, V = 4096, 4096, 14336, 128256
BLOCK = {"layers": 1, "hidden": H, "heads": 32, "ffn": F, "vocab": V, "gated_mlp": True}
MATRICES = 4 * H * H + 3 * H * F


def simulate(model=BLOCK, sharding="generic", device="h100-80gb", parallel=None, **training):
    sections = {"sharding": sharding, "parallel": parallel or {}}
    sections["training"] = {"sequence_length": T, **training}
    ranks = sections["parallel"].get("tensor", 1)
    return zsim.simulate(scenario(model, ranks, {"device": device}, **sections))


def total(result, column, query="count > 0"):
    return result.operators.query(query)[column].sum()


def most_activations(result):
    rows = result.memory.query("rank == 0 and category == 'activation'")
    return rows.bytes.max()


@pytest.mark.parametrize(
    ("loss", "sharding", "saved", "peak"),
    [
        ("full", "generic", 4, 12),  # The fp32 log-softmax, its gradient, and its input's.
        ("in-place", "generic", 4, 10),  # The logits, transformers' fp32 copy and accelerate's.
        ("in-place", "megatron", 4, 6),
        ("chunked", "generic", 2, 2 + 2 / 8),
    ],
)
def test_bytes_for_each_logit(loss, sharding, saved, peak):
    result = simulate(BLOCK | {"hidden": 32, "ffn": 32, "heads": 1}, sharding, loss=loss)
    assert total(result, "saved_bytes") / (T * V) == pytest.approx(saved, rel=0.01)
    assert most_activations(result) / (T * V) == pytest.approx(peak, rel=0.01)


def test_the_fused_loss_runs_all_three_products_in_forward_and_saves_both_gradients():
    result, head = simulate(loss="fused"), "module == 'lm_head'"
    assert total(result, "flops", head) == 3 * 2 * T * H * V
    assert total(result, "backward_seconds", head) == 0
    assert total(result, "saved_bytes", head) == 2 * T * H + 2 * V * H


def test_the_fused_loss_of_a_frozen_head_holds_one_chunk_of_128_rows():
    model = {"source": BLOCK | {"ffn": 8}, "frozen": ["lm_head.*"]}
    result = simulate(model, loss="fused", kernels="fused", recompute="full")
    assert total(result, "saved_bytes", "module == 'lm_head'") == 2 * T * H
    forward = result.memory.query("phase == 'forward' and category == 'activation'").bytes.sum()
    assert forward < T * V  # Half of what the logits would take.
    one = simulate(model | {"source": BLOCK | {"hidden": 32, "heads": 1, "ffn": 8}}, loss="fused")
    assert most_activations(one) < 0.02 * T * V


@pytest.mark.parametrize(("kernels", "per_element"), [("eager", 8), ("fused", 6)])
def test_what_a_gated_mlp_saves(kernels, per_element):
    narrow, wide = (simulate(BLOCK | {"ffn": ffn}, kernels=kernels) for ffn in (F, 2 * F))
    assert total(wide, "saved_bytes") - total(narrow, "saved_bytes") == per_element * T * F


def test_a_kernel_that_stays_eager_saves_what_eager_code_does():
    fused = total(simulate(kernels="fused"), "saved_bytes")
    mixed = total(simulate(kernels="fused", eager_kernels="Activation"), "saved_bytes")
    assert mixed - fused == 2 * T * F  # The activation's result, before it is gated.
    every = simulate(kernels="fused", eager_kernels=["norm", "rotary", "activation"])
    assert total(every, "saved_bytes") == total(simulate(), "saved_bytes")


def test_with_dropout_each_adapter_saves_its_own_input_and_a_mask():
    def saved(dropout):
        lora = {"rank": 8, "targets": ["gate_proj", "up_proj", "q_proj"], "dropout": dropout}
        return total(simulate({"source": BLOCK, "lora": lora}), "saved_bytes")

    # Gate and up no longer share one input. Nothing before q trains, so its mask is not needed.
    assert saved(0.05) - saved(0) == 2 * T * H + 2 * T * H


def test_ligers_swiglu_writes_its_gradients_over_its_inputs():
    thin = {"layers": 1, "hidden": 32, "heads": 1, "ffn": 4 * F, "vocab": 32, "gated_mlp": True}
    liger, compiled = simulate(thin, kernels="fused"), simulate(thin, compile=True)
    # Gate, up, their product, and its gradient; or gate, up, that gradient, and their own two.
    assert most_activations(liger) / (T * 4 * F) == pytest.approx(8, rel=0.01)
    assert most_activations(compiled) / (T * 4 * F) == pytest.approx(10, rel=0.01)


def test_a_fused_norm_saves_its_input_and_one_number_a_token():
    saved = total(simulate(kernels="fused"), "saved_bytes", "module == 'model.norm'")
    assert saved == 2 * T * H + 4 * T  # Its output, which the head saves, and the statistics.


@pytest.mark.parametrize(
    ("length", "pairs"), [(1024, 4 * 1024**2), (3000, 3000**2 + 1096**2), (2 * T, T**2)]
)
def test_packed_documents_attend_only_to_themselves(length, pairs):
    packed, whole = simulate(document_length=length), simulate()
    assert total(packed, "flops", "kind == 'attention'") == pytest.approx(4 * H * pairs, rel=1e-3)
    assert total(packed, "saved_bytes") == total(whole, "saved_bytes")


@pytest.mark.parametrize(("device", "copies"), [("h100-80gb", 2), ("b200", 1)])
def test_megatron_keeps_fp8_weights_and_saves_fp8_inputs(device, copies):
    fp8, bf16 = (simulate(BLOCK, "megatron", device, matmul_dtype=d) for d in ("fp8", None))
    assert fp8.ranks.resting_bytes[0] - bf16.ranks.resting_bytes[0] == copies * MATRICES
    # Three inputs shrink by a byte. Attention keeps its own output, so a cast of that is added.
    saving = 2 * T * H + T * F - T * H
    assert total(bf16, "saved_bytes") - total(fp8, "saved_bytes") == saving


def test_megatron_gathers_fp8_and_reduces_16_bits():
    result = simulate(BLOCK, "megatron", parallel={"tensor": 2}, matmul_dtype="fp8")
    calls = steady_collectives(result).query("name == 'activations'")
    gathers = calls[calls.op == "all_gather"].bytes.tolist()
    # The block's six; the head's two and the embedding's one stay in 16 bits.
    assert sorted(gathers) == [T * H] * 6 + [2 * T * H] * 3
    assert set(calls[calls.op == "reduce_scatter"].bytes) == {2 * T * H}


def test_torchao_saves_no_memory_and_pays_only_when_compiled():
    def block_seconds(**training):
        result = simulate(**training)
        inside = "module.str.contains('layers')"
        return total(result, "forward_seconds", inside) + total(result, "backward_seconds", inside)

    fp8, bf16 = simulate(matmul_dtype="fp8"), simulate()
    assert total(fp8, "saved_bytes") == total(bf16, "saved_bytes")
    assert fp8.ranks.resting_bytes[0] == bf16.ranks.resting_bytes[0]
    assert block_seconds(matmul_dtype="fp8") > block_seconds()
    assert 1 < block_seconds(compile=True) / block_seconds(compile=True, matmul_dtype="fp8") < 2
    head = "module == 'lm_head'"
    assert total(fp8, "forward_seconds", head) == total(bf16, "forward_seconds", head)


@pytest.mark.parametrize(
    ("job", "message"),
    [({"device": "a100-80gb"}, "no fp8 units"), ({"model": inventory((8, 8))}, "no product")],
)
def test_fp8_is_refused_where_it_cannot_run(job, message):
    with pytest.raises(zsim.ScenarioError, match=message):
        simulate(matmul_dtype="fp8", **job)


@pytest.mark.parametrize(
    ("loss", "reference", "copies"),
    [("smoothed", False, 4), ("log-probs", False, 3), ("log-probs", True, 5)],
)
def test_a_loss_outside_the_model_holds_its_copies_of_the_logits(loss, reference, copies):
    """Counted in Trainer's `LabelSmoother` and in LLaMA-Factory's `concatenated_forward`."""
    sizes = {"layers": 1, "hidden": 8, "heads": 1, "vocab": 100_000}
    training = {"sequence_length": 4096, "loss": loss}
    model = {"source": sizes, "reference": reference}
    job = {"model": model, "cluster": {"ranks": 1}, "sharding": "ddp", "training": training}
    peak = zsim.simulate(job).to_dict(advice=False)["peak_bytes"]
    assert peak == pytest.approx(copies * 4 * 4096 * 100_000, rel=0.01)


@pytest.mark.parametrize(("model", "fuses_norms"), [("qwen2.5-0.5b", True), ("gemma-2-2b", False)])
def test_the_hub_has_a_kernel_only_for_llama_s_norm(model, fuses_norms):
    job = {"model": model, "cluster": {"ranks": 1}, "training": {"kernels": "hub"}}
    assert ("rsqrt" not in zsim.simulate(job).operators.to_string()) == fuses_norms
