"""Kernel times against published timings, and against arithmetic."""

import numpy as np
import pytest

import zsim
from benchmarks import kernel_fit
from zsim.hardware.kernels import Attention, Elementwise, Gemm, kernel_seconds
from zsim.hardware.presets import KERNELS, NODES
from zsim.scenario.cluster import DeviceSection

H100 = NODES["h100-80gb"].device
LONG = Attention(4, 32, 8, 65536, 65536, 128, 128, "bf16", causal=True)


@pytest.fixture(scope="module")
def timings():
    return kernel_fit.timings()


@pytest.mark.parametrize(
    ("kind", "median"),
    [("products", 0.1), ("attention", 0.1), ("experts", 0.15), ("pointwise", 0.2)],
)
def test_the_stored_curves_follow_published_timings(timings, kind, median):
    errors = kernel_fit.errors(timings[timings.kind == kind], KERNELS)
    assert np.median(np.abs(errors)) < median


@pytest.mark.parametrize("name", NODES)
def test_no_kernel_beats_the_vendors_peaks(name):
    device = NODES[name].device
    large, thin = Gemm(16384, 16384, 16384, "fp16"), Gemm(1, 16384, 16384, "fp16")
    assert large.flops / kernel_seconds(large, device) < device.peak_flops
    assert kernel_seconds(thin, device) > 2 * 16384**2 / device.memory_bandwidth
    assert LONG.flops / 2 / kernel_seconds(LONG, device) < device.peak_flops


@pytest.mark.parametrize("preset", ["h100-80gb", "a100-80gb", "mi300x"])
def test_a_stated_efficiency_is_the_rate_of_a_large_kernel(preset):
    shares = {"matmul_efficiency": 0.3, "attention_efficiency": 0.2, "memory_efficiency": 0.4}
    rates = {"peak_flops": 1e14, "memory_bandwidth": "1 TB/s", "launch_seconds": "1 ms"}
    device = DeviceSection.model_validate({"preset": preset} | shares | rates).build()
    product = Gemm(32768, 32768, 32768, "bf16")
    assert kernel_seconds(product, device) == pytest.approx(2 * 32768**3 / 3e13, rel=0.02)
    both = sum(kernel_seconds(LONG._replace(backward=b), device) for b in (False, True))
    assert both == pytest.approx(3.5 * 2 * 4 * 32 * 65536**2 * 128 / 2e13, rel=0.03)
    assert kernel_seconds(Elementwise(4 * 10**8), device) == pytest.approx(1e-3 + 1e-3)


def test_a_window_makes_attention_linear_in_the_length():
    short = LONG._replace(window=1024)
    twice = short._replace(queries=2 * short.queries, keys=2 * short.keys)
    assert kernel_seconds(twice, H100) / kernel_seconds(short, H100) == pytest.approx(2, rel=0.02)
    assert kernel_seconds(short, H100) < kernel_seconds(LONG, H100) / 15


def test_flash3_is_one_and_a_half_to_two_times_as_fast_as_flash2_on_hopper():
    """As Shah et al. (2024) report, on one of their shapes."""
    theirs = Attention(2, 16, 16, 8192, 8192, 128, 128, "fp16", causal=True)
    old, new = (
        kernel_seconds(theirs._replace(implementation=k), H100) for k in ("flash2", "flash3")
    )
    assert 1.5 < old / new < 2


def test_a_head_with_an_odd_vocabulary_is_slower_than_a_padded_one():
    odd, padded = (kernel_seconds(Gemm(8192, n, 768, "bf16"), H100) for n in (50257, 50304))
    assert odd > 1.5 * padded


def test_a_kernel_without_work_only_launches():
    assert kernel_seconds(Gemm(0, 8, 8, "bf16"), H100) == H100.launch_seconds


@pytest.mark.parametrize(
    ("name", "ratio"), [("v100-32gb", 125 / 15.7), ("t4", 65 / 8.1), ("a100-80gb", 1)]
)
def test_bf16_runs_at_the_fp32_rate_before_ampere(name, ratio):
    for kernel in (Gemm(32768, 32768, 32768, "bf16"), LONG):
        bf16, fp16 = (
            kernel_seconds(kernel._replace(dtype=dtype), NODES[name].device)
            for dtype in ("bf16", "fp16")
        )
        assert bf16 / fp16 == pytest.approx(ratio, rel=0.02)


def test_fp8_is_refused_on_a_device_without_it():
    with pytest.raises(zsim.ScenarioError, match="a100-80gb has no fp8"):
        kernel_seconds(Gemm(8, 8, 8, "fp8"), NODES["a100-80gb"].device)
