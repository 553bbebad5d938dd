"""Tiles, waves and memory traffic, counted by hand on a device with round numbers."""

from dataclasses import replace

import pytest

from zsim.hardware.devices import AttentionCurve, Device, GemmCurve
from zsim.hardware.kernels import Attention, Elementwise, Gemm, kernel_seconds

UNIT = Device("unit", 1, 1, 0.25, 1e30, 1, 2, 4, 1, 1, 1, launch_seconds=0)
"""It does one 16-bit operation a second, and its memory is never the limit."""
TILE = Gemm(128, 256, 100, "bf16")
HEAD = Attention(1, 1, 1, 128, 1000, 128, 128, "bf16")


def product(kernel, processors=1, **curve):
    return kernel_seconds(kernel, replace(UNIT, processors=processors, gemm=GemmCurve(**curve)))


def attention(kernel, **curve):
    device = replace(UNIT, processors=10, attention=(AttentionCurve("flash", **curve),))
    return kernel_seconds(kernel, device)


def test_operations_are_counted_as_publications_do():
    assert Gemm(2, 3, 5, "bf16", batch=7).flops == 2 * 210
    assert Attention(2, 3, 1, 5, 7, 10, 20, "bf16").flops == 2 * 210 * 30
    assert Elementwise(100).flops == 0


@pytest.mark.parametrize(
    ("dtype", "rate"), [("fp16", 1), ("fp32", 0.25), ("fp8", 1.5), ("int8", 3)]
)
def test_each_dtype_has_its_rate(dtype, rate):
    seconds = product(TILE._replace(dtype=dtype), eight_bit_rate=0.75)
    assert seconds == pytest.approx(2 * 128 * 256 * 100 / rate)


@pytest.mark.parametrize(
    ("rows", "columns", "computed"),
    [
        (128, 256, 128 * 256),
        (256, 128, 128 * 256),
        (120, 504, 2 * 128 * 256),
        (504, 120, 2 * 128 * 256),
        (128, 128, 128 * 128 / 0.8),
        (8, 8, 64 * 64 / 0.5),
    ],
)
def test_the_best_tile_is_computed_whole(rows, columns, computed):
    kernel = Gemm(rows, columns, 100, "bf16", batch=3, grouped=True)
    curve = {"medium_tile_rate": 0.8, "small_tile_rate": 0.5, "ramp_depth": 20, "grouped_rate": 0.6}
    assert product(kernel, **curve) == pytest.approx(2 * 3 * computed * 120 / 0.6)


LARGE_TILES = {"medium_tile_rate": 1e-3, "small_tile_rate": 1e-3}


def test_idle_processors_of_the_last_wave_cost_their_share():
    """Seven tiles on five processors leave three idle."""
    seconds = product(TILE._replace(batch=7), 5, idle_share=0.5, **LARGE_TILES)
    assert seconds == pytest.approx(8.5 * 2 * 128 * 256 * 100)


@pytest.mark.parametrize(("inner", "parts"), [(2047, 1), (3072, 3), (40_960, 4)])
def test_a_few_deep_tiles_are_split_to_fill_the_device(inner, parts):
    """Two tiles on eight processors take as long as one part, which is 1,024 deep at least."""
    seconds = product(TILE._replace(inner=inner, batch=2), 8, idle_share=1, **LARGE_TILES)
    assert seconds == pytest.approx(8 * 2 * 128 * 256 * inner / parts)
    free = product(TILE._replace(inner=inner, batch=2), 8, idle_share=0, **LARGE_TILES)
    assert free == pytest.approx(2 * 2 * 128 * 256 * inner)


@pytest.mark.parametrize(
    ("columns", "dtype", "slower"),
    [(252, "bf16", 2), (248, "bf16", 1), (248, "fp8", 2), (255, "fp32", 1)],
)
def test_rows_that_are_no_multiple_of_16_bytes_halve_the_matrix_units_rate(columns, dtype, slower):
    aligned = TILE._replace(dtype=dtype)
    assert product(aligned._replace(columns=columns)) == pytest.approx(slower * product(aligned))


@pytest.mark.parametrize(
    ("dtype", "read", "written"),
    [("fp32", 4, 4), ("bf16", 2, 2), ("fp16", 2, 2), ("fp8", 1, 2), ("int8", 1, 2)],
)
def test_a_product_reads_two_matrices_and_writes_one(dtype, read, written):
    device = replace(UNIT, matmul_efficiency=1e30, memory_bandwidth=2, launch_seconds=5)
    moved = 3 * ((10 * 7 + 7 * 16) * read + 10 * 16 * written)
    assert kernel_seconds(Gemm(10, 16, 7, dtype, 3), device) == pytest.approx(5 + moved / 2)


def test_a_sharpness_of_two_blends_three_and_four_into_five():
    moved, operations = 2 * (384 * 100 + 128 * 256), 2 * 128 * 256 * 100
    rates = {"peak_flops": operations / 3, "memory_bandwidth": moved / 4}
    device = replace(UNIT, **rates, gemm=GemmCurve(sharpness=2))
    assert kernel_seconds(TILE, device) == pytest.approx(5)


def test_attention_walks_whole_blocks_of_queries_and_padded_heads():
    kernel = Attention(2, 3, 1, 130, 1000, 80, 40, "bf16")
    assert attention(kernel) == pytest.approx(2 * 6 * 256 * 1000 * (96 + 64))


@pytest.mark.parametrize(
    ("mask", "keys"),
    [
        ({"causal": True}, 500),
        ({"window": 200}, 200),
        ({"causal": True, "window": 200}, 180),
        ({"causal": True, "window": 5000}, 500),
    ],
)
def test_a_mask_leaves_its_keys_and_half_a_block(mask, keys):
    """Under a causal window of 200, the first 200 of 1,000 queries see 100 keys on average."""
    assert attention(HEAD._replace(**mask)) == pytest.approx(4 * 128 * 128 * (keys + 64))


def test_each_constant_of_an_attention_kernel_means_what_it_says():
    plain = 4 * 128 * 128 * 1000
    assert attention(HEAD, rate=0.5) == pytest.approx(2 * plain)
    assert attention(HEAD, ramp_keys=500) == pytest.approx(1.5 * plain)
    assert attention(HEAD, tail_waves=0.3) == pytest.approx(4 * plain)
    narrow = HEAD._replace(head_dim=64, value_dim=64)
    assert attention(narrow, softmax_width=32) == pytest.approx(96 / 160 * plain)
    backward = attention(HEAD._replace(backward=True), backward_cost=4)
    assert backward == pytest.approx(4 / 5 * 3.5 * plain)


def test_attention_reads_queries_keys_and_values_and_writes_its_output():
    rates = {"memory_bandwidth": 8, "memory_efficiency": 0.5, "launch_seconds": 5}
    device = replace(UNIT, peak_flops=1e30, **rates)
    elements = 2 * (6 * 10 * (32 + 16) + 3 * 20 * (32 + 16))
    seconds = kernel_seconds(Attention(2, 6, 3, 10, 20, 32, 16, "bf16"), device)
    assert seconds == pytest.approx(5 + elements * 2 / 4)


def test_the_usual_attention_kernel_stands_in_for_one_that_is_not_listed():
    device = replace(UNIT, attention=(AttentionCurve("cudnn"), AttentionCurve("flash2", 0.5)))
    assert kernel_seconds(HEAD, device) == pytest.approx(4 * 128 * 128 * 1000)
