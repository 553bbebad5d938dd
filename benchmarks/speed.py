"""Times each command and Python function, and writes the speeds: `python -m benchmarks.speed`.

Words after that choose the rows whose names have one of them. Those are only printed.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from docs.blocks import DOCS, Row, fill, markdown_table

Job = dict[str, Any]
JOB_FILES = DOCS.parent / "tests" / "data" / "jobs"
IMPORTS = "import numpy, pandas, pydantic, simpy"
_WARM_UP = "import zsim.report.outputs, zsim.cli.app, zsim.verification.proof, zsim.api.sweeps"
_ENOUGH_SECONDS, _MOST_RUNS = 1.5, 3
"""A command is run again, for its least time, until it has had this long or this many runs."""

SMALL: Job = {"model": "llama-3-8b", "cluster": {"ranks": 8}, "sharding": "fsdp"}
LARGE: Job = {
    "model": "llama-3.1-405b",
    "cluster": {"device": "h200", "ranks": 16_384},
    "parallel": {"tensor": 8, "pipeline": 16},
    "training": {"sequence_length": 8192, "accumulation": 16},
    "sharding": "megatron",
}
MIDDLE: Job = SMALL | {"model": "llama-3-70b", "cluster": {"ranks": 512}}
_FULL = {"training": {"sequence_length": 8192, "micro_batch": 4}}
_DEEP = SMALL | {"model": {"layers": 3200, "hidden": 256, "heads": 4, "vocab": 32_000}}
_HYBRID = SMALL | {"cluster": {"ranks": 512}, "sharding": {"framework": "fsdp", "shard_group": 64}}
_LENGTHS = {"lengths": {"median": 600, "p90": 2200}, "samples": 10**6, "batching": "pack"}


def _with(job: Job, section: str, **values: object) -> Job:
    return job | {section: job.get(section, {}) | values}


def _slowed(factor: Callable[[int], float]) -> Job:
    return _with(_HYBRID, "cluster", stragglers={13 * n: factor(n) for n in range(40)})


COMMANDS: dict[str, tuple[object, object]] = {
    "run JOB": (SMALL, LARGE),
    "run JOB --details": (SMALL, LARGE),
    "run JOB --out OUT": (SMALL, LARGE),
    "run JOB_FILE": (
        JOB_FILES / "hf-recipe-zero3" / "sft.yaml",
        JOB_FILES / "megatron-moe-slurm" / "moe.sbatch",
    ),
    "init -o OUT/run.yaml --from JOB_FILE": (JOB_FILES / "hf-recipe-zero3" / "sft.yaml", None),
    "plan JOB --jobs 1": (SMALL, MIDDLE),
    "compare JOB --jobs 1 --vary training.recompute=none,full": (SMALL, LARGE),
    "diagnose JOB --step-time 100s": (SMALL, LARGE),
    "checkpoint JOB": (SMALL, LARGE),
    "partition JOB": (SMALL, LARGE),
    "verify JOB": (SMALL, LARGE),
    "plot JOB timeline -o OUT/plot.png": (SMALL, LARGE),
    "calibrate --scenario JOB --step-time 300ms": (SMALL, None),
    "presets": (SMALL, None),
    "schema": (SMALL, None),
    "--help": (SMALL, None),
}
"""Each command has a small input, and may have a large one."""
GROWTH: dict[str, tuple[str, Job, Job]] = {
    "Jitter on 256 ranks": ("run", SMALL, _with(SMALL, "cluster", ranks=256, jitter=0.02)),
    "40 equal stragglers in 8 shard groups of 64": ("run", _HYBRID, _slowed(lambda _: 1.2)),
    "40 unequal stragglers there": ("run", _HYBRID, _slowed(lambda n: 1.01 + n / 100)),
    "One straggler in the large job": (
        "run",
        LARGE,
        _with(LARGE, "cluster", stragglers={5000: 1.2}),
    ),
    "300,000 steps": ("run", SMALL, _with(SMALL, "training", steps=300_000)),
    "A million samples, packed": ("run", SMALL, SMALL | {"data": _LENGTHS}),
    "The search for a fix": ("run", SMALL, SMALL | _FULL),
    "The search for a fix on 3,200 layers": ("run", _DEEP, _DEEP | _FULL),
    "`verify` with 4,096 micro-batches": (
        "verify",
        SMALL,
        _with(SMALL, "training", accumulation=4096),
    ),
}
"""Each row has a command, a plain job, and that job with what might make it slow."""
CALLS = (
    "zsim.load(job)",
    "result = zsim.simulate(job)",
    "result.verdict",
    "result.to_dict(advice=False)",
    "result.ranks",
    "result.memory",
    "result.parameters",
    "result.collectives",
    "result.timeline_of(0)",
    "result.operators",
    "result.partitions",
    "result.limits",
    "zsim.launch_files(job)",
)
"""The other functions do the work of the command that has their name."""


class Cost(NamedTuple):
    """This is what a process took."""

    seconds: float
    megabytes: float


def python(*arguments: object) -> Cost:
    """Run Python with these arguments, and return its CPU time and peak memory."""
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    command = [sys.executable, *map(str, arguments)]
    pipes: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, **pipes) as child:
        complaint = child.stderr and child.stderr.read()
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise RuntimeError(f"{arguments} failed: {complaint!r}")
    return Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000)


def least(run: Callable[[], Cost]) -> Cost:
    """Return the least cost of a few runs."""
    costs = [run()]
    while len(costs) < _MOST_RUNS and sum(cost.seconds for cost in costs) < _ENOUGH_SECONDS:
        costs.append(run())
    return min(costs)


def zsim_command(line: str, job: object) -> Cost:
    """Return the cost of a command. JOB or JOB_FILE stands for the job, and OUT for a folder."""

    def once() -> Cost:
        with TemporaryDirectory() as folder:
            file = job if isinstance(job, Path) else Path(folder, "job.json")
            if file is not job:
                file.write_text(json.dumps(job))
            words = (file if "JOB" in w else w.replace("OUT", folder) for w in line.split())
            return python("-m", "zsim", *words)

    return least(once)


def is_chosen(name: str) -> bool:
    """Return whether the command line asks for this row."""
    return any(word in name for word in sys.argv[1:] or [""])


def command_rows(imports: float) -> Iterator[Row]:
    """Yield each command's time on its inputs, alone and against the `imports`."""

    def cell(line: str, job: object) -> str:
        seconds = zsim_command(line, job).seconds
        return f"{seconds:.2f} s, {seconds / imports:.1f} x"

    for line in filter(is_chosen, COMMANDS):
        yield f"`{line}`", *(cell(line, job) if job else "" for job in COMMANDS[line])


def growth_rows() -> Iterator[Row]:
    """Yield each demanding job's cost, and its time against the plain job's."""
    plain: dict[str, Cost] = {}
    for name in filter(is_chosen, GROWTH):
        command, simple, job = GROWTH[name]
        if (key := repr((command, simple))) not in plain:
            plain[key] = zsim_command(f"{command} JOB", simple)
        seconds, megabytes = zsim_command(f"{command} JOB", job)
        yield (
            name,
            f"{seconds:.2f} s",
            f"{seconds / plain[key].seconds:.1f} x",
            f"{megabytes:.0f} MB",
        )


def call_rows() -> Iterator[Row]:
    """Yield the time of each of the `CALLS`, made in order once GPT-2 has loaded the libraries."""
    import zsim  # A child starts with its parent's peak memory, so this comes last.

    def timed(job: Job) -> Iterator[str]:
        names = {"zsim": zsim, "job": job}
        for call in CALLS:
            start = time.process_time()
            exec(call, names)
            yield f"{time.process_time() - start:.3f} s"

    if is_chosen("Python"):
        _, *columns = (list(timed(job)) for job in (SMALL | {"model": "gpt2"}, SMALL, LARGE))
        yield from zip((f"`{call}`" for call in CALLS), *columns, strict=True)


if __name__ == "__main__":
    python("-c", f"{IMPORTS}; {_WARM_UP}")
    yardstick = min(python("-c", IMPORTS).seconds for _ in range(_MOST_RUNS))
    blocks = {
        "imports": f"The imports took {yardstick:.2f} s.",
        "commands": markdown_table(("`zsim`", "Small", "Large"), command_rows(yardstick)),
        "growth": markdown_table(("Job", "Time", "Against the plain job", "Memory"), growth_rows()),
        "calls": markdown_table(("Call", "Small", "Large"), call_rows()),
    }
    if sys.argv[1:]:
        print(*blocks.values(), sep="\n\n")
    else:
        fill("reference.md", blocks)
