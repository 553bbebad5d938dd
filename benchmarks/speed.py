"""Measures speed and memory, and writes docs/speed.md: `python -m benchmarks.speed`."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any

import numpy as np
import simpy

import zsim
from docs.blocks import DOCS, Row, fill, markdown_table
from zsim.frameworks.registry import FRAMEWORKS
from zsim.model.tensors import Tensor
from zsim.partition.choice import STRATEGIES
from zsim.partition.strategies import PartitionRequest

STEPS, BLOCKS = 3, 80
SCENARIOS = DOCS.parent / "scenarios"

SHARDINGS: dict[str, Any] = {name: name for name in FRAMEWORKS} | {
    f"{name}, stage 3": {"framework": name, "stage": 3} for name in ("generic", "deepspeed")
}
_MESH = {"tensor": 8, "pipeline": 16, "virtual_stages": 8}
_LLAMA = {
    "model": "llama-3.1-405b",
    "cluster": {"ranks": 16_384},
    "training": {"sequence_length": 4096, "accumulation": 16},
    "parallel": _MESH,
    "sharding": "megatron",
}
LARGE_JOBS: dict[str, dict[str, Any]] = {
    "Llama-3.1-405B on 16,384 ranks: tensor 8, pipeline 16 x 8 chunks, 16 micro-batches": _LLAMA,
    "The same with one straggler": _LLAMA
    | {"cluster": {"ranks": 16_384, "stragglers": {5000: 1.2}}},
    "Llama-3.1-405B on 16,384 ranks: FSDP2, 64 micro-batches": _LLAMA
    | {"training": {"sequence_length": 4096, "accumulation": 64}}
    | {"parallel": {}, "sharding": "fsdp"},
    "DeepSeek-V3 on 2,048 ranks: pipeline 16, expert 64, 120 micro-batches": {
        "model": "deepseek-v3",
        "cluster": {"ranks": 2048},
        "training": {"sequence_length": 4096, "accumulation": 120},
        "parallel": {"pipeline": 16, "expert": 64},
        "sharding": {"framework": "megatron", "options": {"moe_token_dispatcher_type": "alltoall"}},
    },
    "Llama-3-70B on 64 ranks: FSDP2, 7,500 micro-batches": {
        "model": "llama-3-70b",
        "cluster": {"ranks": 64},
        "training": {"accumulation": 7500},
        "sharding": "fsdp",
    },
}
_LONGEST_TIMELINE = 1000
"""A job with more micro-batches than this is measured without its timeline."""


def best_seconds(work: Callable[[], object], repeats: int = 3) -> float:
    """Return the least CPU time that `work` takes."""

    def once() -> float:
        start = time.process_time()
        work()
        return time.process_time() - start

    return min(once() for _ in range(repeats))


def process_per_rank(ranks: int) -> None:
    """Run the simplest direct model: each rank computes each block, then joins a barrier."""
    env = simpy.Environment()
    barriers = [[ranks, env.event()] for _ in range(STEPS * 2 * BLOCKS)]

    def rank() -> Generator[simpy.Event, None, None]:
        for barrier in barriers:
            yield env.timeout(1)
            barrier[0] -= 1
            yield barrier[1] if barrier[0] else barrier[1].succeed()

    for _ in range(ranks):
        env.process(rank())
    env.run()


def simulate(framework: str | dict[str, object], ranks: int) -> tuple[object, ...]:
    """Simulate Llama-3-70B, and return the results that a user would read."""
    result = zsim.simulate(
        {"model": "llama-3-70b", "cluster": {"ranks": ranks}, "sharding": framework}
    )
    return result.step_time, result.verdict, result.ranks


def simulate_large(name: str) -> tuple[object, ...]:
    """Simulate one of the `LARGE_JOBS`, and return the results that a user would read."""
    job = LARGE_JOBS[name]
    result = zsim.simulate(job)
    if job["training"]["accumulation"] > _LONGEST_TIMELINE:
        return result.verdict, result.ranks
    return result.ranks, result.timeline_of(job["cluster"]["ranks"] - 1)


def in_new_process(*arguments: object) -> tuple[float, float]:
    """Run Python with these arguments, and return its wall seconds and peak megabytes."""
    start = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL
    ) as child:
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise RuntimeError(f"{arguments} failed")
    return time.perf_counter() - start, usage.ru_maxrss / 1000


def megabytes_of(call: str) -> float:
    """Return the peak memory of a new process that makes this call to this module."""
    return in_new_process("-c", f"from benchmarks import speed; speed.{call}")[1]


def large_rows(bare: float, megabytes: dict[str, float]) -> Iterator[Row]:
    """Yield a row for each large job. `bare` is the time of `process_per_rank`."""
    for name in LARGE_JOBS:
        seconds = best_seconds(lambda name=name: simulate_large(name))
        yield name, f"{seconds:.2f} s", f"{bare / seconds:.1f} x", f"{megabytes[name]:.0f} MB"


def framework_rows(bare: float, megabytes: dict[str, float]) -> Iterator[Row]:
    """Yield a row for each framework. `bare` is the time of `process_per_rank`."""
    for name, job in SHARDINGS.items():
        few, some, many = (
            best_seconds(lambda n=n, job=job: simulate(job, n)) for n in (64, 4096, 16_384)
        )
        yield (
            name,
            f"{some:.2f} s",
            f"{bare / some:.0f} x",
            f"{many / few:.1f} x",
            f"{megabytes[name]:.0f} MB",
        )


def epoch_seconds(batching: str | None) -> float:
    """Return the CPU time of a job on 512 ranks, with a million samples or with full sequences."""
    zsim.simulate({"model": "gpt2", "cluster": {"ranks": 2}}).ranks  # noqa: B018 - loads libraries
    data = batching and {"lengths": {"median": 600, "p90": 2200}, "samples": 10**6}
    job = {"model": "llama-3-70b", "cluster": {"ranks": 512}, "sharding": "fsdp"}
    job["training"] = {"sequence_length": 4096, "micro_batch": 2, "accumulation": 2}
    start = time.process_time()
    result = zsim.simulate(job | {"data": data and data | {"batching": batching}})
    _ = result.step_time, result.verdict, result.ranks
    return time.process_time() - start


def epoch_rows() -> Iterator[Row]:
    """Yield a row for each batching. Each run has a new process, so that nothing is cached."""

    def once(batching: str | None) -> float:
        code = f"from benchmarks import speed; print(speed.epoch_seconds({batching!r}))"
        return float(subprocess.check_output([sys.executable, "-c", code]))

    times = {name: min(map(once, [name] * 3)) for name in (None, "pad", "padding-free", "pack")}
    for name, seconds in times.items():
        yield name or "full sequences", f"{seconds:.2f} s", f"{seconds / times[None]:.1f} x"


def task_rows() -> Iterator[Row]:
    """Yield the times of the slow strategies and of whole commands."""
    sizes = np.random.default_rng(0).lognormal(13, 1.5, 1000).astype(int)
    tensors = tuple(Tensor(f"t{i}", (int(size),)) for i, size in enumerate(sizes))
    for name in ("balanced", "hybrid"):
        requests = (
            PartitionRequest(
                ranks=n, tensors=tensors, groups=(tensors,), flats=(tensors,), buckets=(tensors,)
            )
            for n in (8, 64, 1024)
        )
        slowest = max(best_seconds(lambda r=r, name=name: STRATEGIES[name](r)) for r in requests)
        yield (
            f"`{name}`, 1,000 random tensors, slowest of 8, 64 and 1,024 ranks",
            f"{slowest:.2f} s",
        )
    plan, _ = in_new_process("-m", "zsim", "plan", SCENARIOS / "plan-llama-3-8b.yaml")
    yield "`zsim plan`, Llama-3-8B on 64 H100s", f"{plan:.0f} s"
    verify = max(
        in_new_process("-m", "zsim", "verify", path)[0] for path in SCENARIOS.glob("*.yaml")
    )
    yield "`zsim verify`, the slowest shipped scenario", f"{verify:.1f} s"
    yield "`zsim --help`", f"{in_new_process('-m', 'zsim', '--help')[0]:.2f} s"


if __name__ == "__main__":
    headers = (
        "Framework",
        "4,096 ranks",
        "Against a process per rank",
        "16,384 ranks over 64",
        "Memory at 16,384",
    )
    # A child starts with its parent's peak, so memory is measured while this process is small.
    sizes = {name: megabytes_of(f"simulate({job!r}, 16384)") for name, job in SHARDINGS.items()}
    sizes |= {name: megabytes_of(f"simulate_large({name!r})") for name in LARGE_JOBS}
    yardstick = best_seconds(lambda: process_per_rank(4096), 2)
    large_headers = "Job", "Time", "Against a process per rank at 4,096", "Memory"
    fill(
        "speed.md",
        {
            "frameworks": markdown_table(headers, framework_rows(yardstick, sizes)),
            "large": markdown_table(large_headers, large_rows(yardstick, sizes)),
            "epochs": markdown_table(("Batching", "Time", "Against full"), epoch_rows()),
            "tasks": markdown_table(("Task", "Time"), task_rows()),
        },
    )
