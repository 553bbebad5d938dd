import gzip
import json

import pytest
from measured import SIZES, nccl_log, profiler_trace, true_seconds
from support import scenario

import zsim
from zsim.calibration.fit import calibrate, read_measurements
from zsim.calibration.measurements import Measurements, TimedCollective


@pytest.mark.parametrize("layout", ["old", "mpirun", "srun", "new"])
@pytest.mark.parametrize("op", ["all_reduce", "all_gather", "reduce_scatter", "broadcast"])
def test_every_layout_gives_op_ranks_and_the_out_of_place_time(layout, op, saved):
    ranks = 16 if (layout, op) == ("srun", "broadcast") else None
    samples = read_measurements([saved(nccl_log(layout, op), "output.txt")], ranks).samples
    assert [(s.op, s.bytes, s.ranks) for s in samples] == [(op, size, 16) for size in SIZES[1:]]
    assert [s.seconds for s in samples] == pytest.approx(
        [true_seconds(op, n) for n in SIZES[1:]], rel=1e-3
    )


def test_a_fit_on_every_other_size_predicts_the_rest_through_a_scenario(cli, saved, tmp_path):
    log = saved(nccl_log("new", "all_gather", SIZES[::2]), "nccl.log")
    assert cli("calibrate", log, "--out", tmp_path).status == 0
    assert (tmp_path / "fit.png").exists()
    cluster = {"calibration": str(tmp_path / "calibration.yaml"), "ranks": 16}
    for size in (size for size in SIZES[1::2] if size >= 2**20):
        assert zsim.collective_time(cluster, "all_gather", size) == pytest.approx(
            true_seconds("all_gather", size), rel=0.02
        )
    used = zsim.load(
        saved(scenario(cluster={"calibration": "calibration.yaml", "inter_node": {"latency": 1}}))
    )
    machines = used.settings.cluster.build()
    assert (machines.device.name, machines.inter_node.latency) == ("a100-40gb", 1)
    assert machines.inter_node.bandwidth * machines.inter_node.efficiency == pytest.approx(
        40e9, rel=0.02
    )
    with pytest.raises(zsim.ScenarioError, match="the calibration is of a100-40gb"):
        used.replace({"cluster.device": "h200"})


def test_init_takes_device_ranks_and_links_from_a_log(cli, saved, tmp_path):
    log = saved(nccl_log("new", "all_gather"), "nccl.log")
    assert (
        cli("init", "--model", "gpt2", "--nccl-log", log, "-o", tmp_path / "run.yaml").status == 0
    )
    cluster = zsim.load(tmp_path / "run.yaml").data["cluster"]
    assert (cluster["device"], cluster["ranks"]) == ("a100-40gb", 16)
    assert zsim.collective_time(cluster, "all_gather", 2**30) == pytest.approx(
        true_seconds("all_gather", 2**30), rel=0.02
    )


@pytest.mark.parametrize("layout", ["old", "new", "gloo"])
def test_a_trace_gives_the_full_buffer_and_the_time_without_waiting(layout, saved):
    found = read_measurements(
        [saved(gzip.compress(json.dumps(profiler_trace(layout)).encode()), "rank0.json.gz")]
    )
    assert found.samples == [("all_gather", 8000, 4, None, pytest.approx(70e-6), 1)]
    assert found.step_times == [0.25]


def test_one_measured_step_is_reproduced(cli, saved, tmp_path):
    path = saved(scenario("gpt2", training={"micro_batch": 16}))
    assert (
        cli("calibrate", "--scenario", path, "--step-time", "200 ms", "--out", tmp_path).status == 0
    )
    calibrated = zsim.load(path, {"cluster.calibration": "calibration.yaml"})
    assert zsim.simulate(calibrated).step_time == pytest.approx(0.2, rel=1e-3)
    assert "at its peak rates" in cli("calibrate", "--scenario", path, "--step-time", "1 ms").err


@pytest.mark.parametrize("text", ["", "NCCL WARN Cuda failure\n", nccl_log("new", sizes=[0])])
def test_a_log_without_usable_rows(text, cli, saved):
    run = cli("calibrate", saved(text, "nccl.log"))
    assert run.status == 2
    assert "nccl.log: no usable rows" in run.err


def test_other_hardware_is_refused_and_an_overriding_key_is_named(cli, saved):
    log = saved(nccl_log("new"), "a100.log")
    other = saved(nccl_log("new").replace("A100-SXM4-40GB", "NVIDIA H200"), "h200.log")
    assert "calibrate each by itself" in cli("calibrate", log, other).err
    assert "runs on h100-80gb" in cli("calibrate", log, "--scenario", saved(scenario())).err
    stated = saved(scenario(cluster={"device": "a100-40gb", "inter_node": {"bandwidth": "1 GB/s"}}))
    assert "Remove cluster.inter_node.bandwidth" in cli("calibrate", log, "--scenario", stated).out


def test_a_trace_with_a_number_too_long_to_read(cli, saved):
    run = cli("calibrate", saved('{"traceEvents": [' + "1" * 5000 + "]}", "trace.json"))
    assert run.status == 2
    assert "trace.json: nested too deeply, or a number is too long" in run.err


def test_a_scenario_given_as_a_measurement_is_pointed_to_its_flag(cli, saved):
    run = cli("calibrate", saved(scenario()), "--step-time", "1s")
    assert run.status == 2 and "with --scenario" in run.err


def test_a_device_that_is_not_the_scenarios_and_a_step_of_zero_are_refused(cli, saved):
    command = "calibrate", "--scenario", saved(scenario()), "--step-time"
    assert "the scenario runs on h100-80gb" in cli(*command, "1s", "--device", "h200").err
    assert "must be above 0" in cli(*command, "0").err


def test_a_file_from_before_the_cpu_had_a_cost_still_gives_its_step(saved):
    """The first release wrote this for a step of 40 ms."""
    device = {"preset": "h100-80gb", "matmul_efficiency": 0.65913}
    device |= {"attention_efficiency": 0.18974, "memory_efficiency": 0.73455}
    path = saved({"version": 1, "cluster": {"device": device}}, "calibration.yaml")
    sections = {"training": {"micro_batch": 8}, "sharding": "megatron"}
    result = zsim.simulate(scenario("gpt2", 8, {"calibration": str(path)}, **sections))
    assert result.step_time == pytest.approx(0.04, rel=0.1)


def test_a_step_that_says_little_of_the_device_earns_a_note(cli, saved):
    tiny = saved(scenario(sharding="megatron"))
    out = cli("calibrate", "--scenario", tiny, "--step-time", "50 ms", "--json").out
    figures = json.loads(out)
    assert "waits for the CPU" in figures["notes"][0]
    assert "wrapper_cost" in figures["cluster"]["device"]
    low, high = figures["step"]["step_time_range"]
    assert low < 0.05 < high
    assert "CUDA graphs" in cli("calibrate", "--scenario", tiny, "--step-time", "1 ms").err
    slow = saved(scenario("gpt2", 16, {"inter_node": {"bandwidth": "10 GB/s"}}), "slow.yaml")
    assert "Transfers take" in cli("calibrate", "--scenario", slow, "--step-time", "0.2s").out


def test_a_log_of_sends_gives_their_rate(cli, saved, tmp_path):
    """Its sends take as long as the made-up broadcasts: the whole buffer at the bus rate."""
    sends = nccl_log("new", "broadcast").replace("broadcast_perf", "sendrecv_perf")
    assert cli("calibrate", saved(sends, "nccl.log"), "--out", tmp_path).status == 0
    cluster = {"calibration": str(tmp_path / "calibration.yaml"), "ranks": 16}
    assert zsim.collective_time(cluster, "send", 2**28) == pytest.approx(
        true_seconds("broadcast", 2**28), rel=0.02
    )


def trace_of_a_group(listed, size, world=16):
    """Return a trace of one all-gather of 1 GB in 20 ms, on nodes of eight."""
    details = {"Collective name": "_allgather_base", "In msg nelems": 10**9 // size}
    details |= {"dtype": "Byte", "Group size": size, "Process Group Ranks": listed}
    kernel = {"ph": "X", "cat": "kernel", "name": "ncclDevKernel", "ts": 0, "dur": 20_000}
    step = {"ph": "X", "name": "ProfilerStep#1", "ts": 0, "dur": 900_000}
    trace = {"distributedInfo": {"world_size": world}, "deviceProperties": [{"name": "H100"}] * 8}
    return json.dumps(trace | {"traceEvents": [kernel | {"args": details}, step]})


@pytest.mark.parametrize(
    ("listed", "size", "world", "stride"),
    [
        *(("[0, 8]", 2, 16, 8), ("[3, 11]", 2, 16, 8), ("[8, 9]", 2, 16, 1), ("[]", 16, 16, 1)),
        *(("[1, 9, 17, ..., 505]", 64, 512, 8), ("", 2, 8, 1)),
        *(("[0, 1, 8, 9]", 4, 16, None), ("[7, 8]", 2, 16, None), ("", 2, 16, None)),
    ],
)
def test_a_traced_group_lies_where_its_ranks_are(listed, size, world, stride, saved):
    found = read_measurements([saved(trace_of_a_group(listed, size, world), "trace.json")])
    assert [(s.ranks, s.stride) for s in found.samples] == [(size, stride)] * bool(stride)
    assert any("left out" in note for note in found.notes) == (not stride)


def test_a_trace_of_small_groups_fits_the_link_they_cross_and_counts_the_whole_job(cli, saved):
    trace = saved(trace_of_a_group("[0, 8]", 2, world=32), "trace.json")
    cluster = json.loads(cli("calibrate", trace, "--json").out)["cluster"]
    assert "intra_node" not in cluster
    # Eight groups each send half of 1 GB from a node in 20 ms.
    seconds = zsim.collective_time(cluster | {"ranks": 16}, "all_gather", 10**10)
    assert seconds == pytest.approx(10 * 15 / 16 / 200, rel=0.05)
    other = saved(scenario("gpt2", 16))
    assert "the traced job 32" in cli("calibrate", trace, "--scenario", other).err


@pytest.mark.parametrize("name", ["NVIDIA GeForce RTX 4090 Laptop GPU", "NVIDIA A100"])
def test_a_log_from_a_device_without_a_preset_asks_for_one(name, cli, saved):
    log = saved(nccl_log("new").replace("A100-SXM4-40GB", name), "nccl.log")
    assert f"measured on {name}, and that names no single preset" in cli("calibrate", log).err
    assert cli("calibrate", log, "--device", "rtx4090").status == 0


def test_a_patched_driver_gives_its_cards_the_same_name(cli, saved):
    log = saved(nccl_log("new").replace("A100-SXM4-40GB", "NVIDIA GeForce RTX 4090"), "nccl.log")
    patched = saved(scenario(cluster={"device": "rtx4090-p2p"}))
    assert cli("calibrate", log, "--scenario", patched).status == 0


@pytest.mark.parametrize(
    ("device", "measured", "others"),
    [("rtx4090", {2: 20, 8: 5}, {}), ("mi300x", {2: 40}, {8: 7 * 40})],
)
def test_a_fit_follows_how_the_rate_changes_with_the_ranks(device, measured, others):
    def seconds(ranks, rate):
        return (ranks - 1) / ranks * 4 / rate

    samples = [
        TimedCollective("all_gather", 4 * 10**9, n, 8, seconds(n, r)) for n, r in measured.items()
    ]
    cluster = calibrate(Measurements(samples), device=device).cluster
    for ranks, rate in (measured | others).items():
        found = zsim.collective_time(cluster | {"ranks": ranks}, "all_gather", 4 * 10**9)
        assert found == pytest.approx(seconds(ranks, rate), rel=0.03)
