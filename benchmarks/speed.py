"""Measures speed and memory, and writes docs/speed.md: `python -m benchmarks.speed`."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Generator, Iterator

import numpy as np
import simpy

import zsim
from docs.blocks import DOCS, Row, fill, markdown_table
from zsim.frameworks.registry import FRAMEWORKS
from zsim.model.tensors import Tensor
from zsim.partition.choice import STRATEGIES
from zsim.partition.request import Request

STEPS, BLOCKS = 3, 80
SCENARIOS = DOCS.parent / "scenarios"


def best_seconds(work: Callable[[], object], repeats: int = 3) -> float:
    def once() -> float:
        start = time.process_time()
        work()
        return time.process_time() - start

    return min(once() for _ in range(repeats))


def process_per_rank(ranks: int) -> None:
    """The least that a direct model does: each rank computes each block, then joins a barrier."""
    env = simpy.Environment()
    meetings = [[ranks, env.event()] for _ in range(STEPS * 2 * BLOCKS)]

    def rank() -> Generator[simpy.Event, None, None]:
        for meeting in meetings:
            yield env.timeout(1)
            meeting[0] -= 1
            yield meeting[1] if meeting[0] else meeting[1].succeed()

    for _ in range(ranks):
        env.process(rank())
    env.run()


def simulate(framework: str | dict[str, object], ranks: int) -> tuple[object, ...]:
    result = zsim.simulate(
        {"model": "llama-3-70b", "cluster": {"ranks": ranks}, "sharding": framework}
    )
    return result.step_time, result.verdict, result.ranks


def in_new_process(*arguments: object) -> tuple[float, float]:
    """Wall seconds, and the most resident megabytes."""
    start = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL
    ) as child:
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise RuntimeError(f"{arguments} failed")
    return time.perf_counter() - start, usage.ru_maxrss / 1000


def framework_rows() -> Iterator[Row]:
    jobs = {name: name for name in FRAMEWORKS}
    jobs |= {
        f"{name}, stage 3": {"framework": name, "stage": 3} for name in ("generic", "deepspeed")
    }
    # A child starts with its parent's peak, so memory is measured while this process is small.
    script = "from benchmarks.speed import simulate; simulate({!r}, 16384)"
    megabytes = {name: in_new_process("-c", script.format(job))[1] for name, job in jobs.items()}
    bare = best_seconds(lambda: process_per_rank(4096), 2)
    for name, job in jobs.items():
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


def task_rows() -> Iterator[Row]:
    sizes = np.random.default_rng(0).lognormal(13, 1.5, 1000).astype(int)
    tensors = tuple(Tensor(f"t{i}", (int(size),)) for i, size in enumerate(sizes))
    for name in ("balanced", "hybrid"):
        requests = (
            Request(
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
    fill(
        "speed.md",
        {
            "frameworks": markdown_table(headers, framework_rows()),
            "tasks": markdown_table(("Task", "Time"), task_rows()),
        },
    )
