"""Steps on machines made so that one resource decides, against arithmetic."""

import pytest
from support import inventory, scenario

import zsim

L, H, F, V, S = 4, 2048, 8192, 4096, 4096
SIZES = {"layers": L, "hidden": H, "heads": 16, "ffn": F, "vocab": V}
MATRICES = L * (4 * H * H + 2 * H * F) + H * V
PEAK, LINK = 1e14, 1e9
EVEN = {"partition": "tensor-slice"}  # The paper takes every collective as shared equally.
IDEAL = {
    "preset": "cpu",
    "peak_flops": PEAK,
    "matmul_efficiency": 0.5,
    "attention_efficiency": 0.25,
    "memory_bandwidth": "1e9 TB/s",
    "memory_efficiency": 1,
    "launch_seconds": 0,
    "dispatch_seconds": 0,
    "overlap_slowdown": 0,
}
PRODUCTS = 6 * S * MATRICES / (0.5 * PEAK)
# Causal, so half of the scores; backward's five products against forward's two.
ATTENTION = L * 4 * S * S * H / 2 * 3.5 / (0.25 * PEAK)


def run(
    model=SIZES, ranks=1, device=None, link=LINK, sharding="generic", parallel=None, **training
):
    links = {"bandwidth": f"{link} B/s", "efficiency": 1, "latency": 0}
    cluster = {"device": IDEAL | (device or {}), "intra_node": links}
    training = {"sequence_length": S} | training
    sections = {"training": training, "sharding": sharding, "parallel": parallel or {}}
    return zsim.simulate(scenario(model, ranks, cluster, **sections))


def seconds_in(result, kind):
    rows = result.operators[result.operators.kind == kind]
    return rows.forward_seconds.sum(), rows.backward_seconds.sum()


def test_a_compute_bound_step():
    result = run()
    assert seconds_in(result, "matmul") == pytest.approx((PRODUCTS / 3, PRODUCTS * 2 / 3))
    # The blocks that the mask's edge crosses are computed whole.
    expected = ATTENTION / 3.5, ATTENTION * 2.5 / 3.5
    assert seconds_in(result, "attention") == pytest.approx(expected, rel=0.04)
    assert result.step_time == pytest.approx(PRODUCTS + ATTENTION, rel=0.01)


def test_micro_batches_add_up():
    assert run(accumulation=5).step_time == pytest.approx(5 * (PRODUCTS + ATTENTION), rel=0.01)


def test_full_recomputation_repeats_forward_but_for_the_last_product():
    again = 2 * S * L * (4 * H * H + H * F) / (0.5 * PEAK) + ATTENTION / 3.5
    assert run(recompute="full").step_time == pytest.approx(PRODUCTS + ATTENTION + again, rel=0.01)


def test_fp32_runs_at_its_own_rate():
    step = run(device={"fp32_flops": PEAK / 8}, precision="fp32").step_time
    assert step == pytest.approx(8 * (PRODUCTS + ATTENTION), rel=0.01)


def test_packed_documents_attend_only_to_themselves():
    forward, _ = seconds_in(run(sequence_length=4 * S, document_length=S), "attention")
    assert forward == pytest.approx(4 * ATTENTION / 3.5, rel=0.04)


def test_a_window_bounds_the_keys_that_a_query_sees(saved):
    config = {"model_type": "mistral", "num_hidden_layers": L, "hidden_size": H, "vocab_size": V}
    config |= {"num_attention_heads": 16, "intermediate_size": F, "sliding_window": S}
    result = run(str(saved(config, "config.json")), sequence_length=16 * S, attention="flash2")
    pairs = 16 * S * S - S * S / 2
    forward, _ = seconds_in(result, "attention")
    assert forward == pytest.approx(L * 4 * pairs * H / (0.25 * PEAK), rel=0.02)


def test_fused_pointwise_work_reads_and_writes_each_value_once():
    rows = run(device={"memory_bandwidth": "1 TB/s"}, kernels="fused").operators.set_index("name")
    assert rows.forward_seconds["gelu"] == pytest.approx(L * 2 * S * F * 2 / 1e12)
    assert rows.backward_seconds["gelu"] == pytest.approx(L * 3 * S * F * 2 / 1e12)
    assert rows.forward_seconds["norm"].sum() == pytest.approx((2 * L + 1) * 2 * S * H * 2 / 1e12)
    assert rows.forward_seconds["add"].sum() == pytest.approx(2 * L * 3 * S * H * 2 / 1e12)


def test_a_slow_cpu_sets_the_pace():
    matrices = inventory(*[(64, 64)] * 10)
    step = run(matrices, device={"dispatch_seconds": 1}, sequence_length=1).step_time
    assert step == pytest.approx(3 * 10, rel=0.05)


def test_megatrons_layers_keep_the_cpu_busy_where_simumax_measured_it():
    """Twelve blocks of Llama-3-70B on eight B200s, whose kernels are too short to hide it."""
    model = {"layers": 12, "hidden": 8192, "heads": 64, "kv_heads": 8, "ffn": 28672}
    model |= {"vocab": 128256, "gated_mlp": True, "tied_embeddings": False}
    training = {"sequence_length": 4096, "accumulation": 32}
    sections = {"training": training, "sharding": "megatron", "parallel": {"tensor": 8}}
    step = zsim.simulate(scenario(model, 8, {"device": "b200"}, **sections)).step_time
    assert step == pytest.approx(2.0737, rel=0.08)


@pytest.mark.parametrize("ranks", [2, 8])
@pytest.mark.parametrize(("stage", "passes"), [(0, 2), (1, 2), (2, 2), (3, 3)])
def test_a_link_bound_step_moves_what_the_zero_paper_says(ranks, stage, passes):
    """Twice the model, and three times in stage 3 (Rajbhandari et al. 2020, section 7)."""
    result = run(ranks=ranks, link=1e5, sharding={"stage": stage} | (EVEN if stage else {}))
    size = 2 * result.parameters.elements.sum()
    assert result.step_time == pytest.approx(passes * size * (ranks - 1) / ranks / 1e5, rel=0.01)


@pytest.mark.parametrize("transfer", [0.25, 3.0])
def test_overlap_hides_all_but_one_bucket_or_all_but_one_layers_backward(transfer):
    """Each of n layers takes 1 to go forward, 2 to go back, and `transfer` to be reduced."""
    n, unit = 10, 2 * S * H * H / (0.5 * PEAK)
    link = 2 * H * H / (transfer * unit)  # Two ranks exchange a matrix's bytes once.

    def step(overlap):
        sharding = {"stage": 0, "options": {"overlap": overlap, "bucket_size": 2 * H * H}}
        return run(inventory(*[(H, H)] * n), 2, link=link, sharding=sharding).step_time / unit

    assert step(overlap=False) == pytest.approx(n * (3 + transfer), rel=1e-3)
    assert step(overlap=True) == pytest.approx(
        n + n * max(2, transfer) + min(2, transfer), rel=1e-3
    )


STREAM = 2 * S * H
"""Bytes of the residual stream."""
ENDLESS = 1e20


@pytest.mark.parametrize("axis", ["tensor", "context"])
def test_an_axis_with_free_links_divides_the_compute(axis):
    step = run(ranks=2, link=ENDLESS, parallel={axis: 2}).step_time
    assert step == pytest.approx((PRODUCTS + ATTENTION) / 2, rel=0.02)


def test_dtensor_waits_for_every_collective_unless_it_overlaps_them():
    """A block's two halves each gather and scatter the stream both ways; the two ends once."""
    link = 2e11
    exposed = (8 * L + 4) * STREAM / 2 / link

    def step(link, **more):
        return run(ranks=2, link=link, sharding="fsdp", parallel={"tensor": 2} | more).step_time

    assert step(link) - step(ENDLESS) == pytest.approx(exposed, rel=0.01)
    # The embedding has no product to hide its two behind.
    hidden = step(link, tensor_overlap=True) - step(ENDLESS)
    assert hidden == pytest.approx(2 * STREAM / 2 / link, rel=0.02)


def test_megatron_hides_backwards_all_reduces_behind_the_weights_gradients():
    def step(link):
        parallel = {"tensor": 2, "sequence": False}
        return run(ranks=2, link=link, sharding="megatron", parallel=parallel).step_time

    assert step(2e11) - step(ENDLESS) == pytest.approx((2 * L + 1) * STREAM / 2e11, rel=0.01)


def test_the_busiest_expert_rank_sets_the_pace():
    def experts(imbalance):
        model = SIZES | {"experts": 4, "experts_per_token": 2}
        rows = run(model, 2, parallel={"expert": 2}, expert_imbalance=imbalance).operators
        return rows.forward_seconds[rows.name == "experts"].sum()

    assert experts(1.5) == pytest.approx(1.5 * L * 2 * 2 * S * 2 * H * F / (0.5 * PEAK))


def test_the_cpu_is_named_where_it_limits_the_step(cli, saved):
    """A tiny model's kernels take microseconds, and a large micro-batch's take milliseconds."""
    tiny = scenario(ranks=1, sharding="megatron")
    large = scenario("gpt2", 1, training={"micro_batch": 64})
    assert "CPU's" in cli("run", "--details", saved(tiny)).out
    assert "CPU's" not in cli("run", "--details", saved(large)).out
