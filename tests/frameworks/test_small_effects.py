"""Figures that look wrong at first sight, each held against its cause."""

import pytest

import zsim


def peak(job, changes):
    return zsim.simulate(zsim.load(job, changes)).ranks.steady_peak_bytes.max()


def test_recomputed_ulysses_holds_its_operands_from_before_the_exchange_too():
    length, hidden = 4096, 512
    job = {
        "model": {"layers": 1, "hidden": hidden, "heads": 8, "vocab": 1024, "gated_mlp": True},
        "cluster": {"ranks": 2},
        "parallel": {"context": 2, "context_exchange": "all-to-all"},
        "training": {"sequence_length": length, "attention": "unfused"},
    }
    extra = peak(job, {"training.recompute": "attention"}) - peak(job, {})
    assert extra == 3 * (length // 2) * hidden * 2


def test_only_buckets_in_flight_let_a_larger_micro_batch_hold_less():
    job = {
        "model": {"layers": 6, "hidden": 4096, "heads": 32, "vocab": 256},
        "cluster": {"ranks": 4, "device": "a100-80gb"},
        "sharding": {"framework": "generic", "stage": 2},
        "parallel": {"tensor": 2},
        "optimizer": "sgd",
        "training": {"sequence_length": 128, "recompute": "full", "steps": 2},
    }
    two, blocking = {"training.micro_batch": 2}, {"sharding.options.overlap": False}
    assert peak(job, two) < peak(job, {})
    assert peak(job, two | blocking) > peak(job, blocking)


def test_six_data_ranks_differ_from_megatron_only_in_the_experts_padding():
    """The bytes were recorded from Megatron-Core 0.16.1 with `record_megatron_parallel.py`."""
    dense, experts = [286_723_584] * 5 + [286_718_464], [3_758_104_576] * 4 + [3_758_080_000] * 2
    sizes = {"layers": 4, "hidden": 4096, "heads": 32, "kv_heads": 8, "ffn": 14336, "vocab": 32000}
    job = {
        "model": sizes | {"gated_mlp": True, "experts": 8, "experts_per_token": 2},
        "cluster": {"ranks": 6},
        "parallel": {"expert": 2},
        "sharding": {"framework": "megatron", "options": {"overlap_grad_reduce": True}},
    }
    of_experts = zsim.simulate(job).ranks.master_bytes.to_numpy() - dense
    assert list(of_experts[::2]) == list(of_experts[1::2])  # The two ranks of an expert group.
    assert of_experts.sum() == sum(experts)
    assert of_experts == pytest.approx(experts, abs=16 * 1024)
