"""`zsim diagnose`, on made-up logs whose sizes follow from each job's shapes."""

import gzip
import textwrap

import pytest
from support import scenario

import zsim
from zsim.analysis.diagnosis.crash import Crash
from zsim.analysis.diagnosis.log import read_log
from zsim.io import files
from zsim.io.units import GIB, MIB
from zsim.simulation.run import simulate

OWN = "Including non-PyTorch memory, this process has {} GiB memory in use. "
OTHER = "Process 7 has {} GiB memory in use. "
TRAINING = {"sequence_length": 1024, "micro_batch": 12, "attention": "unfused"}
JOB = scenario("gpt2", 2, sharding="ddp", training=TRAINING, evaluation={"micro_batch": 20})


def message(asked="9.10 GiB", free=6.0, live=58.0, unused=13.0, middle=None):
    middle = OWN.format(f"{79 - free:.2f}") if middle is None else middle
    return (
        f"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {asked}. GPU 0 has a total "
        f"capacity of 79.00 GiB of which {free:.2f} GiB is free. {middle}Of the allocated memory "
        f"{live:.2f} GiB is allocated by PyTorch, and {unused:.2f} GiB is reserved by PyTorch but "
        "unallocated. If reserved but unallocated memory is large try setting"
    )


def printed(size):
    """A large request is rounded up to 2 MiB, and printed with two decimals."""
    size = -(-size // (2 * MIB)) * 2 * MIB
    return f"{size / GIB:.2f} GiB" if size > GIB else f"{size / MIB:.2f} MiB"


def prefixed(prefix, width=47, text=None):
    return "".join(f"{prefix}{line}\n" for line in textwrap.wrap(text or message(), width))


@pytest.fixture(scope="module")
def outcome():
    return simulate(zsim.load(JOB))


@pytest.fixture
def crash(outcome, saved):
    return lambda text: Crash(outcome, read_log(saved(text, "train.log")))


OLD = "CUDA out of memory. Tried to allocate 9.10 GiB (GPU 1; 79.00 GiB total capacity; 58.00 GiB "
RANKS = zip(*(prefixed(f"[rank{n}]: ").splitlines(keepends=True) for n in (0, 1)), strict=True)
LOGS = {
    "plain": message(),
    "cached": OLD + "already allocated; 6.00 GiB free; 13.00 GiB cached)",
    "in total": OLD + "already allocated; 6.00 GiB free; 71.00 GiB reserved in total by PyTorch)",
    "typo": message().replace("capacity", "capacty").replace("GPU 0", "GPU \x01"),
    "pools": message().replace("ch, and", "ch, with 1.00 GiB allocated in private pools, and"),
    "torchrun": prefixed("[default3]:[rank3]: "),
    "srun": prefixed(" 12: "),
    "pdsh": prefixed("node-7.local: [2025-01-02 09:14:02,123] [ERROR] "),
    "kubernetes": prefixed("2025-01-02T09:14:02.123456Z stderr F "),
    "ray": prefixed("\x1b[36m(Worker pid=61, ip=10.0.0.1)\x1b[0m ERROR 10-12 09:14:02 [a.py:1] "),
    "cut inside words": "\r\n".join(message()[i : i + 31] for i in range(0, 500, 31)),
    "two ranks": "".join(map("".join, RANKS)),
    "survived, then cut short": message("1.00 GiB") + "\n" + message() + message()[:110],
    "no-break spaces": message().replace(" ", "\xa0").encode(),
    "utf-16": prefixed("").encode("utf-16"),
    "gzip": gzip.compress(b"\xff\0" + message().encode()),
}


@pytest.mark.parametrize("form", LOGS)
def test_every_form_of_a_log_gives_the_same_figures(form, saved):
    found = read_log(saved(LOGS[form], "train.log")).message
    figures = found.requested, found.capacity, found.free, found.allocated, found.unused
    assert figures == (round(9.1 * GIB), 79 * GIB, 6 * GIB, 58 * GIB, 13 * GIB)


def test_a_message_is_found_across_blocks(saved, monkeypatch):
    monkeypatch.setattr(files, "_BLOCK", 97)
    log = "step 1, loss 2.0\r" * 2000 + "\n" + message() + "\nexit\n" * 4000
    assert read_log(saved(log, "train.log")).message.unused == 13 * GIB


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (message(), "fragmentation"),
        (message(live=71, unused=1), "tensors"),
        (message("30.00 GiB"), "tensors"),
        (message("64.00 MiB", 0, 78, 0.3), "tensors"),
        (message(live=71, unused=1, middle=OTHER.format(73.0)), "tensors"),
        (message(live=20, unused=1, middle=OTHER.format(51.0) + OWN.format(22.0)), "other-process"),
        (
            message(live=20, unused=1, middle=OTHER.format(51.0) + OTHER.format(22.0)),
            "other-process",
        ),
        (message(live=20, unused=1, middle=OWN.format(22.0)), "other-process"),
        (message(live=20, unused=1, middle=OWN.format("17179869184.00")), "other-process"),
        (message(free=30, live=20, unused=1, middle="25.00 GiB allowed; "), "tensors"),
        (message(free=40, live=37, unused=1), None),
        (message()[:150], None),
        ("RuntimeError: CUDA error: out of memory", None),
        ("", None),
    ],
)
def test_the_cause_follows_from_the_figures(text, cause, crash):
    assert crash(text).cause == cause


@pytest.mark.parametrize(
    ("size", "words"),
    [
        (12 * 1024 * 50257 * 4, "logits in fp32"),
        (12 * 1023 * 50257 * 4, "logits in fp32"),
        (20 * 1024 * 50257 * 4, "logits in fp32, in the evaluation"),
        (12 * 12 * 1024 * 1024 * 4, "attention scores in fp32"),
        (50257 * 768 * 4, "wte.weight"),
        (12 * 1024 * 3072 * 2, "mlp"),
    ],
)
def test_the_tensor_is_found_by_its_size(size, words, crash):
    assert words in crash(message(printed(size))).allocation[0]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Tried to allocate more than 1EB memory.", "a request for more than 1 EB"),
        (
            "Allocation was preemptively rejected because it would exceed "
            "per_process_memory_fraction limit. Requested size: 2.30 GiB",
            "asked for 2.30 GiB, which would pass its per_process_memory_fraction",
        ),
    ],
    ids=["1 EB", "rejected"],
)
def test_a_request_that_pytorch_refuses_is_named(text, words, cli, saved):
    log = saved(f"torch.OutOfMemoryError: CUDA out of memory. {text}", "train.log")
    assert words in cli("diagnose", saved(JOB), "--log", log).out


def test_a_log_of_another_job_is_said_to_be_one(crash):
    found = crash(message("11.11 GiB", live=71, unused=1).replace("79.00", "141.00"))
    assert (found.allocation, len(found.contradictions)) == ([], 3)


@pytest.mark.parametrize("text", [message(), "Cuda failure 2 'out of memory'"], ids=["log", "nccl"])
def test_the_screen_is_short_and_has_the_fix_of_run(text, cli, saved):
    job = saved(scenario("gpt2", 2, {"device": {"memory": "12 GiB"}}, training=TRAINING))
    lines = cli("diagnose", job, "--log", saved(text, "train.log")).out.splitlines()
    assert len(lines) <= 16 and max(map(len, lines)) <= 100
    assert ("NCCL" in lines[0]) == ("Cuda failure" in text)
    assert all(key in "".join(lines) for key in zsim.simulate(job).fix["change"])


@pytest.mark.parametrize(
    ("factor", "key"), [(0.3, "training.sequence_length"), (4, "cluster.inter_node.bandwidth")]
)
def test_each_suspect_gives_the_measured_time(factor, key, cli, saved):
    job = zsim.load(scenario("gpt2", 16, sharding="ddp", training={"micro_batch": 32}))
    seconds = factor * zsim.simulate(job).step_time
    *simulated, _ = zsim.diagnose(job, step_time=seconds)["suspects"]
    assert any(key in suspect["change"] for suspect in simulated)
    for suspect in simulated:
        other = zsim.simulate(job.replace(suspect["change"]))
        low, high = other.step_time_range
        assert low <= seconds <= high or other.step_time == pytest.approx(seconds, rel=0.1)
    lines = cli("diagnose", saved(job.text()), "--step-time", f"{seconds}s").out.splitlines()
    assert len(lines) <= 16 and max(map(len, lines)) <= 100


def test_a_usual_time_has_no_suspects(outcome):
    assert zsim.diagnose(JOB, step_time=outcome.step_time)["suspects"] == []


@pytest.mark.parametrize(
    "flags", ["", "--step-time 0s", "--log none.log", "--log a --step-time 1s"]
)
def test_bad_input_is_refused(flags, cli, saved):
    assert cli("diagnose", saved(JOB), *flags.split()).status == 2
