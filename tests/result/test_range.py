"""Every step time comes with a range, and with a reason that is true of the job."""

import json

import pytest
from support import scenario

import zsim
from zsim.report.comparison import ranges_sentence

MODEL = {"layers": 4, "hidden": 2048, "heads": 16, "vocab": 8000}
BUSY = {"sequence_length": 4096, "micro_batch": 4, "accumulation": 8}
STATED = {"matmul_efficiency": 0.6, "memory_efficiency": 0.6}
USUAL, CALIBRATED = "jobs like it were measured", "the device is calibrated"


def job(ranks=16, model=MODEL, training=BUSY, parallel=None, **cluster):
    return scenario(model, ranks, cluster, training=training, parallel=parallel or {})


def spread(data):
    result = zsim.simulate(data)
    low, high = result.step_time_range
    assert low < result.step_time < high
    return high / low, result.step_time_range_reason


UNLIKE = {
    "on over 2,240 ranks": job(4096),
    "in an NVLink domain": job(fabric={"nvlink_domain": 16}),
    "on an oversubscribed fabric": job(fabric={"oversubscription": 2}),
    "on a device with this peak": job(device={"peak_flops": 2e15}),
    "under torch-zero on several ranks": job() | {"sharding": "torch-zero"},
    "under ddp on several ranks": job() | {"sharding": "ddp"},
    "with adamw-8bit": job() | {"optimizer": "adamw-8bit"},
    "with adafactor": job(1) | {"optimizer": "adafactor"},
    "with a paged optimizer": job(1) | {"optimizer": {"paged": True}},
    "with offload under fsdp": job()
    | {"sharding": {"framework": "fsdp", "options": {"offload_policy": "cpu"}}},
    "at the fp32 rate": job(device="v100-32gb"),
    "over PCIe": job(2, device="a100-pcie-80gb"),
    "over slingshot": job(fabric="slingshot"),
    "under zero-bubble": job(parallel={"pipeline": 2, "schedule": "zero-bubble"}),
    "with int8 weights": job(
        model={"source": MODEL, "frozen_dtype": "int8", "lora": {"rank": 8, "targets": "q_proj"}}
    ),
}


@pytest.mark.parametrize("how", UNLIKE)
def test_what_no_published_run_has_widens_the_range(how):
    (usual, why), (wider, reason) = spread(job()), spread(UNLIKE[how])
    assert (why, reason.split("; ")[0]) == (USUAL, f"no measured run {how}")
    assert wider > usual


def test_a_job_that_the_cpu_paces_has_a_wider_range():
    """One token's kernels take microseconds, and 16,384 tokens' take far longer than to issue."""
    (usual, why), (wider, reason) = spread(job(1)), spread(job(1, training={"sequence_length": 1}))
    assert why == USUAL and "the CPU paces it" in reason
    assert wider > usual


def test_ddp_was_measured_on_one_rank():
    assert spread(job(1) | {"sharding": "ddp"})[1] == USUAL


@pytest.mark.parametrize("device", ["rtx4090", "l40s"])
@pytest.mark.parametrize("ranks", [2, 8])
def test_the_range_holds_the_hosts_that_people_reported(device, ranks):
    """Their all-reduces ran at 2.2 to 14 GB/s."""
    light = {"sequence_length": 1024}
    result = zsim.simulate(job(ranks, training=light, device=device))
    assert "hosts differ 6-fold" in result.step_time_range_reason
    low, high = result.step_time_range
    for rate in (2.2, 14):
        link = {"bandwidth": f"{rate} GB/s", "efficiency": 1, "contention": 0}
        known = zsim.simulate(job(ranks, training=light, device=device, intra_node=link))
        assert low < known.step_time < high
        assert "hosts differ" not in known.step_time_range_reason
    assert "hosts differ" not in spread(job(1, device=device))[1]


def test_a_fabric_that_the_job_does_not_cross_is_no_reason():
    assert spread(job(8, fabric={"nvlink_domain": 16, "oversubscription": 2}))[1] == USUAL
    assert spread(job(fabric={"oversubscription": 2, "nodes_per_switch": 2}))[1] == USUAL


def test_only_the_link_that_a_job_crosses_vouches_for_its_network():
    link = {"efficiency": 0.8}
    assert "over 2,240 ranks" in spread(job(4096, device=STATED))[1]
    assert spread(job(4096, device=STATED, inter_node=link))[1] == CALIBRATED
    domain = {"device": STATED, "fabric": {"nvlink_domain": 16}, "training": {}}
    assert "NVLink domain" in spread(job(**domain, inter_node=link))[1]
    assert spread(job(**domain, intra_node=link))[1] == CALIBRATED


ONE_PLAN = ["--pin", "parallel", "--vary", "sharding.framework=fsdp", "--jobs", "1"]


@pytest.mark.parametrize(
    "command", [["run"], ["checkpoint"], ["compare"], ["plan", *ONE_PLAN]], ids=lambda c: c[0]
)
def test_every_command_gives_the_reason(command, cli, saved):
    path = saved(job(2, training={"micro_batch": 1}, device={"peak_flops": 1e14}))
    reason = "no measured run on a device with this peak"
    assert reason in " ".join(cli(*command, "--details", path).out.split())
    figures = json.loads(cli(*command, "--details", path, "--json").out)
    row = figures.get("runs", [figures])[0]
    assert row["step_time_range_reason"] == reason
    assert row["step_time_range"][0] < row["step_time"] < row["step_time_range"][1]


def test_compare_names_each_reason_and_its_ties(cli, saved):
    vary = ["--vary", "cluster.device=a100-80gb,h100-80gb,h800"]
    command = ["compare", saved(job(1)), *vary]
    screen = " ".join(cli(*command).out.split())
    assert "(no measured run on the h800): h800" in screen
    assert f"({USUAL}): h100-80gb; a100-80gb" in screen
    # On one rank an H800 is an H100, and an A100 has a third of their peak.
    figures = json.loads(cli(*command, "--json").out)
    assert sorted([figures["best"], *figures["ties"]]) == [1, 2]


def test_runs_with_one_reason_share_a_line_whatever_the_rounding():
    """26.5% lies between two whole percents, so a last digit would decide."""
    rows = [
        {"step_time": step, "step_time_range": [0.9 * step, 1.265 * step]}
        | {"step_time_range_reason": USUAL}
        for step in (n / 7 for n in range(1, 200))
    ]
    assert "\n" not in ranges_sentence(("run", row) for row in rows)


@pytest.mark.parametrize(
    ("framework", "expert", "is_unmeasured"),
    [("fsdp", 16, True), ("fsdp", 8, False), ("megatron", 16, False)],
)
def test_experts_across_nodes_were_measured_only_under_megatron(framework, expert, is_unmeasured):
    """pytorch/torchtitan#2107 reports 23.7 s for such a job, where zsim gave 14.0."""
    sizes = {"layers": 1, "hidden": 256, "heads": 4, "vocab": 256}
    job = {"model": sizes | {"experts": 16, "experts_per_token": 2}, "cluster": {"ranks": 16}}
    result = zsim.simulate(job | {"sharding": framework, "parallel": {"expert": expert}})
    assert ("experts across nodes" in result.step_time_range_reason) == is_unmeasured
    assert not is_unmeasured or result.step_time_range[1] > result.step_time * 23.7 / 14.0
