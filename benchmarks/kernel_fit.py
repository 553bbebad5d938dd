"""Fits the kernels' curves to timings of single kernels.

A constant belongs to every chip, to one chip, or to one attention kernel. What is fitted here is
the rate of a short burst; `sustained.json` says how much of it lasts through a training run.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import gmean

from benchmarks.measurements import DATA
from benchmarks.solver import Constants, Key, Prior, Values, by_owner, series_weights, solve
from zsim.hardware.kernels import Attention, Elementwise, Gemm, Kernel, kernel_seconds
from zsim.hardware.presets import IMPLEMENTATIONS, SHEETS, USUAL_ATTENTION, device_of

BURST = {
    "every chip": {
        "sustained_clock": 1.0,
        "wrapper_cost": 1.0,
        "overlap_slowdown": 0.0,
        "flash1_rate": 0.5,
    }
}
SHARED = {
    "launch_seconds": Prior(3e-6),
    "memory_efficiency": Prior(0.8, 1),
    "medium_tile_rate": Prior(0.9, 1),
    "small_tile_rate": Prior(0.6, 1),
    "ramp_depth": Prior(64),
    "idle_share": Prior(0.7, 1),
    "sharpness": Prior(2, 8, 1),
    "grouped_rate": Prior(0.9, 1),
    "eight_bit_rate": Prior(0.9, 1),
}
PER_IMPLEMENTATION = {
    "backward_cost": Prior(2.5),
    "ramp_keys": Prior(200),
    "tail_waves": Prior(0.5),
    "softmax_width": Prior(30),
}
USUAL_MATMUL, USUAL_ATTENTION_SHARE = 0.8, 0.7
"""The second is an attention kernel's efficiency over that of the chip's GEMMs."""
PULL = 0.03
_DIRECTIONS = {"bwd": ("dgrad", "wgrad"), "both": ("fwd", "dgrad", "wgrad")}


def timings() -> pd.DataFrame:
    """Return a row per timing, with the kernels that were timed."""
    readers = {
        "products": _linear,
        "experts": _experts,
        "attention": _attention,
        "pointwise": _pointwise,
    }
    tables = []
    for kind, reader in readers.items():
        table = pd.read_csv(DATA / f"{kind}.csv")
        tables.append(table.assign(kind=kind, kernels=[[*reader(r)] for r in table.itertuples()]))
    rows = pd.concat(tables, ignore_index=True)
    return rows.assign(chip=[SHEETS[device]["chip"] for device in rows.device])


def _gemms(row: Any, **group: Any) -> Iterator[Kernel]:
    m, n, k = row.m, row.n, row.k
    shapes = {"fwd": (m, n, k), "dgrad": (m, k, n), "wgrad": (n, k, m)}
    for direction in _DIRECTIONS.get(row.direction, [row.direction]):
        yield Gemm(*shapes[direction], row.dtype, **group)
    if row.direction == "wgrad":  # Timed by itself, it adds to a gradient in fp32.
        yield Elementwise(6 * n * k * group.get("batch", 1))


def _linear(row: Any) -> Iterator[Kernel]:
    yield from _gemms(row)
    inputs, weights, outputs = row.m * row.k, row.n * row.k, row.m * row.n
    both = [inputs, weights] if row.direction == "fwd" else [outputs]
    for elements in {"input": [inputs], "both": both}.get(row.casts, []):
        yield Elementwise(2 * elements)  # Find the scale.
        yield Elementwise(3 * elements)  # Cast.
    if row.casts == "input-by-block":
        yield Elementwise(3 * inputs)


def _experts(row: Any) -> Iterator[Kernel]:
    group = {"batch": row.experts, "grouped": row.op != "mlp"}
    if row.op == "grouped":
        yield from _gemms(row, **group)
        return
    tokens = row.experts * row.m
    yield Gemm(row.m, 2 * row.n, row.k, row.dtype, **group)
    yield Elementwise(6 * tokens * row.n)
    yield Gemm(row.m, row.k, row.n, row.dtype, **group)
    if row.op == "experts":  # Tokens go to their experts, and come back.
        yield from [Elementwise(2 * tokens * row.k)] * 2


def _attention(row: Any) -> Iterator[Kernel]:
    shape = (row.batch, row.heads, row.kv_heads, row.seq, row.seq, row.head_dim, row.head_dim_v)
    for backward in {"fwd": [False], "bwd": [True], "both": [False, True]}[row.direction]:
        yield Attention(*shape, row.dtype, bool(row.causal), None, row.kernel, backward)
    if row.cache_write:
        yield Elementwise(4 * row.batch * row.seq * row.kv_heads * (row.head_dim + row.head_dim_v))


def _pointwise(row: Any) -> Iterator[Kernel]:
    yield Elementwise(round(row.tensors * row.rows * row.cols * (4 if row.dtype == "fp32" else 2)))


def errors(rows: pd.DataFrame, constants: Constants) -> np.ndarray:
    """Return each row's predicted over measured time, less one."""
    devices = {name: device_of(name, constants, BURST) for name in rows.device.unique()}
    seconds = [
        sum(kernel_seconds(kernel, devices[device]) for kernel in kernels)
        for device, kernels in zip(rows.device, rows.kernels, strict=True)
    ]
    return np.array(seconds) * 1e6 / rows.time_us.to_numpy() - 1


def fit(rows: pd.DataFrame) -> Constants:
    """Return the constants. GEMMs and pointwise work go first, since attention builds on them."""
    fused = rows[rows.kind == "attention"]
    plain = rows[rows.kind != "attention"]
    priors = {("every chip", name): prior for name, prior in SHARED.items()}
    for chip in plain.chip[plain.kind != "pointwise"].unique():
        priors[chip, "matmul_efficiency"] = Prior(min(_best_share(chip), 0.99), 1)
    values = _solve(priors, plain, {})
    priors = {(k, name): p for k in fused.kernel.unique() for name, p in PER_IMPLEMENTATION.items()}
    for kernel in set(fused.kernel) - set(fused.kernel[fused.direction != "fwd"]):
        del priors[kernel, "backward_cost"]
    for chip, kernel in fused.groupby(["chip", "kernel"]).groups:
        priors[chip, kernel] = Prior(_best_share(chip) * USUAL_ATTENTION_SHARE, 1)
    return _completed(values | _solve(priors, fused, values))


def _solve(priors: dict[Key, Prior], rows: pd.DataFrame, known: Values) -> Values:
    weights = series_weights(rows, ["source", "kind", "device"])

    def weighted(values: Values) -> np.ndarray:
        return weights * np.log1p(errors(rows, _completed(known | values)))

    return solve(priors, weighted, PULL)


def _best_share(chip: str) -> float:
    """Return the best GEMM rate that anyone published for the chip, over its peak."""
    own = (s for s in SHEETS.values() if s["chip"] == chip and not s["relative"])
    shares = (float(s["best_tflops"]) / float(s["tflops"]) for s in own if s["best_tflops"])
    return next(shares, USUAL_MATMUL)


def _completed(values: Values) -> Constants:
    """Return the constants, with a stand-in for each one that has no timing."""
    constants = by_owner(values)
    for kernel in IMPLEMENTATIONS:
        usual = {name: prior.value for name, prior in PER_IMPLEMENTATION.items()}
        constants[kernel] = usual | constants.get(kernel, {})
    chips = {chip: constants.setdefault(chip, {}) for chip in USUAL_ATTENTION}
    for chip, own in chips.items():
        own.setdefault("matmul_efficiency", min(1.0, _best_share(chip)))
    shares = [c["flash2"] / c["cudnn"] for c in chips.values() if "flash2" in c and "cudnn" in c]
    flash2_share = float(gmean(shares or [1.0]))
    for own in chips.values():
        if "flash2" not in own and "cudnn" in own:
            own["flash2"] = own["cudnn"] * flash2_share
        own.setdefault("flash2", own["matmul_efficiency"] * USUAL_ATTENTION_SHARE)
        own.setdefault("cudnn", own.get("flash3", own["flash2"]))
        own.setdefault("flash3", own["cudnn"])
    return constants
