"""nccl-tests' output as launchers, editors and its own options change it."""

import json
import re

import pytest
from measured import SIZES, bus_factor, nccl_log, true_seconds

import zsim
from zsim.calibration.fit import calibrate, read_measurements

CLEAN = nccl_log("new")


@pytest.fixture
def read(saved):
    return lambda text, ranks=None: read_measurements([saved(text, "nccl.log")], ranks)


@pytest.mark.parametrize(
    "prefix",
    [
        *("node0: ", "[pod/x] ", "[pod/mpi-0/launcher] ", "[job@1,0]<stdout>:", "\x1b[0m"),
        *("2025-03-01T12:00:01.5Z ", "Mar  1 12:00:01 node0 run[77]: ", "1740830401 "),
    ],
)
def test_a_prefix_changes_nothing(prefix, read):
    assert read("".join(f"{prefix}{line.strip()}\n" for line in CLEAN.splitlines())) == read(CLEAN)


def test_colours_change_nothing(read):
    assert read(CLEAN.replace("float", "\x1b[32mfloat\x1b[0m")) == read(CLEAN)


def listing(ranks, dots="# ...", op="all_reduce"):
    lines = nccl_log("new", op).splitlines()
    kept = [lines[2 + rank] if rank is not ... else dots for rank in ranks]
    return "\n".join([*lines[:2], *kept, *lines[18:]])


@pytest.mark.parametrize("asked", [None, 16])
@pytest.mark.parametrize(
    ("ranks", "per_node"),
    [([0, 1, ..., 15], 8), ([0, 15], 8), ([0, 1, ...], None), (range(8), None)],
)
def test_a_shortened_list_of_ranks(ranks, per_node, asked, read):
    found = read(listing(ranks), asked)
    assert {(s.ranks, s.ranks_per_node) for s in found.samples} == {(16, per_node)}
    assert ["taken to have 16" in note for note in found.notes] == ([] if asked else [True])


def test_ranks_settles_what_the_log_cannot_and_never_passes_in_silence(read):
    unknown = listing([0, 1, ...], op="broadcast")
    with pytest.raises(zsim.ScenarioError, match=r"nccl\.log: .*give --ranks"):
        read(unknown)
    assert read(unknown, 16).samples[0].ranks == 16
    with pytest.raises(zsim.ScenarioError, match="lists rank 15, so --ranks cannot be 8"):
        read(listing([0, ..., 15]), 8)
    assert "--ranks does not apply" in read(CLEAN, 32).notes[0]


def split_log(group_of, size, rate):
    """All-gathers in groups of `size` on four nodes of eight, at a bus rate in bytes a second."""
    lines = ["# Collective test starting: all_gather_perf"] + [
        f"#  Rank {r:2} Group {group_of(r):2} Pid 7 on n{r // 8} device {r % 8} [0x10] NVIDIA H200"
        for r in range(32)
    ]
    for count in (2**n for n in range(26, 33)):
        seconds = count * (size - 1) / size / rate
        figures = f"{seconds * 1e6:.1f} {count / seconds / 1e9:.2f} {rate / 1e9:.2f} 0"
        lines.append(f"{count} {count // 4} float none -1 {figures} {figures}")
    return "\n".join(lines)


@pytest.mark.parametrize(
    ("group_of", "size", "link", "link_rate"),
    [(lambda r: r % 8, 4, "inter_node", 8 * 20e9), (lambda r: r // 8, 8, "intra_node", 20e9)],
)
def test_groups_that_run_at_once_share_a_nodes_network(group_of, size, link, link_rate, read):
    found = read(split_log(group_of, size, 20e9))
    assert {sample.ranks for sample in found.samples} == {size}
    cluster = calibrate(found).cluster
    assert cluster.keys() & {"inter_node", "intra_node"} == {link}
    assert cluster.get("ranks_per_node", 8) == 8
    ranks = 32 if link == "inter_node" else 8
    seconds = zsim.collective_time(cluster | {"ranks": ranks}, "all_gather", 2**34)
    assert 2**34 * (ranks - 1) / ranks / seconds == pytest.approx(link_rate, rel=0.1)


def test_uneven_groups_are_refused(read):
    with pytest.raises(zsim.ScenarioError, match="not evenly spaced"):
        read(split_log(lambda r: r & 2, 16, 20e9))


def test_the_json_report_gives_what_the_log_gives(read):
    def result(size):
        seconds = true_seconds("all_reduce", size)
        rate = size / seconds / 1e9
        timing = {"time": seconds * 1e6, "alg_bw": rate, "bus_bw": rate * bus_factor("all_reduce")}
        return {"size": size, "redop": "sum", "root": "    -1", "out_of_place": timing}

    devices = [
        {"rank": r, "hostname": f"n{r // 8}", "device": r % 8, "device_info": "A100-SXM4-40GB"}
        for r in range(16)
    ]
    report = {"args": ["build/all_reduce_perf", "-J", "out.json"], "config": {"devices": devices}}
    found, clean = read(json.dumps(report | {"results": [*map(result, SIZES)]})), read(CLEAN)
    assert found.device == clean.device
    assert found.samples == [
        sample._replace(seconds=pytest.approx(sample.seconds, rel=1e-3)) for sample in clean.samples
    ]


def test_the_time_to_enqueue_is_not_taken_for_the_transfers(read):
    """Under `-C 1`, only the time column changes."""
    found = read(re.sub(r"(sum -1) \S+", r"\1 9.0", CLEAN))
    assert "-C 1" in found.notes[0]
    assert [sample.bytes for sample in found.samples] == [
        n for n in SIZES if n / true_seconds("all_reduce", n) > 1e8
    ]
    for sample in found.samples:
        assert sample.seconds == pytest.approx(true_seconds("all_reduce", sample.bytes), rel=0.05)
    assert read(CLEAN).notes == []


@pytest.mark.parametrize("config", [{"ngpus": 8}, {"ngpus": 2, "nthreads": 4}])
@pytest.mark.parametrize("listed", [range(16), (0, 8)])
def test_a_json_report_of_cpu_times_and_several_devices_a_process(config, listed, read):
    devices = [{"rank": r, "pid": 7, "hostname": f"n{r // 8}", "device": r % 8} for r in listed]
    timing = {"cpu_time": 9.0, "alg_bw": 40, "bus_bw": 40}
    report = {"args": ["broadcast_perf"], "config": config | {"devices": devices}}
    found = read(json.dumps(report | {"results": [{"size": 10**9, "out_of_place": timing}]}))
    assert found.samples == [("broadcast", 10**9, 16, 8, pytest.approx(1 / 40), 1)]
    assert found.notes == []


def unnamed_log(ranks, columns, algorithm_rate, bus_rate):
    lines = [f"#  Rank {r} Pid 7 on n{r // 8} device {r % 8} [0x10] H200" for r in range(ranks)]
    figures = f"{1e6 / algorithm_rate:.0f} {algorithm_rate:.2f} {bus_rate:.2f} 0"
    return "\n".join([*lines, f"1000000000 250000000 float {columns} {figures} {figures}"])


@pytest.mark.parametrize(
    ("name", "log", "op", "is_guess"),
    [
        ("out.log", (16, "sum -1", 26, 26), "send", False),
        ("out.log", (16, "", 26, 26), "send", False),
        ("sendrecv_perf.log", (2, "sum -1", 26, 26), "send", False),
        ("all_reduce_perf.log", (2, "sum -1", 26, 26), "all_reduce", False),
        ("out.log", (2, "sum -1", 26, 26), "all_reduce", True),
        ("sendrecv_perf.log", (16, "sum -1", 16, 30), "all_reduce", False),
        ("out.log", (200, "sum -1", 20, 19.9), "reduce_scatter", True),
        ("alltoall.log", (16, "none -1", 16, 15), "all_to_all", False),
        ("out.log", (16, "none -1", 16, 15), "all_gather", True),
        ("sendrecv.log", (16, "sum -1", 0.5, 0.5), "send", False),
    ],
)
def test_a_log_that_does_not_name_its_program(name, log, op, is_guess, saved):
    found = read_measurements([saved(unnamed_log(*log), name)])
    assert [(sample.op, sample.ranks) for sample in found.samples] == [(op, log[0])]
    assert [f"taken for {op}" in note for note in found.notes] == [True] * is_guess


def test_rows_that_could_be_any_reduction_or_are_a_gather_are_not_fitted(read):
    with pytest.raises(zsim.ScenarioError, match="does not say which program"):
        read(unnamed_log(16, "sum -1", 0.5, 0.94))
    with pytest.raises(zsim.ScenarioError, match="no collective that zsim simulates"):
        read(unnamed_log(16, "none 0", 16, 15))
