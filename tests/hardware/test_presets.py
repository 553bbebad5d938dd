"""Device presets: their names, capacities and notes."""

import pytest
from support import scenario

import zsim
from zsim.hardware.presets import KERNELS, NODES, SHEETS, SUSTAINED, device_of
from zsim.io.units import GIB
from zsim.scenario.cluster import ClusterSection


def cluster_of(device, **keys):
    return ClusterSection.model_validate({"device": device, "ranks": 8} | keys).build()


@pytest.mark.parametrize(
    ("name", "preset"),
    [
        ("H100", "h100-80gb"),
        ("NVIDIA H100 80GB HBM3", "h100-80gb"),
        ("NVIDIA H100 PCIe", "h100-pcie"),
        ("NVIDIA H100 NVL", "h100-nvl"),
        ("NVIDIA A100-SXM4-40GB", "a100-40gb"),
        ("NVIDIA A100 80GB PCIe", "a100-pcie-80gb"),
        ("NVIDIA A100-PCIE-40GB", "a100-pcie-40gb"),
        ("NVIDIA A800-SXM4-80GB", "a800-80gb"),
        ("NVIDIA GeForce RTX 3090", "rtx3090"),
        ("NVIDIA RTX A6000", "rtx-a6000"),
        ("A6000", "rtx-a6000"),
        ("NVIDIA GH200 480GB", "gh200"),
        ("GH200", "gh200"),
        ("NVIDIA H20", "h20"),
        ("H200 141 GB", "h200"),
        ("L40S PCIe", "l40s"),
        ("Tesla T4", "t4"),
        ("AMD Instinct MI325X", "mi325x"),
        ("AMD Instinct MI250X/MI250", "mi250x"),
        ("NVIDIA GH200 144G HBM3e", "gh200-141gb"),
        ("NVIDIA GH200", "gh200"),
        ("NVIDIA A100-PG509-200", "a100-40gb"),
        ("NVIDIA GeForce RTX 4090", "rtx4090"),
        ("Tesla V100-SXM2-32GB", "v100-32gb"),
        ("nvidia_rtx_a6000", "rtx-a6000"),
        ("a100_80g", "a100-80gb"),
    ],
)
def test_a_device_is_found_by_the_name_that_its_driver_prints(name, preset):
    assert cluster_of(name).device.name == preset


@pytest.mark.parametrize(
    "name",
    [
        *("Tesla V100-PCIE-16GB", "A800 80GB PCIe", "NVIDIA H800 PCIe", "NVIDIA A100-SXM-64GB"),
        *("NVIDIA GeForce RTX 4090 Laptop GPU", "RTX 5090 Mobile", "NVIDIA GeForce RTX 4090 D"),
        *("NVIDIA H100 80GB HBM3 MIG 3g.40gb", "NVIDIA A100-SXM4-80GB MIG 3g.40gb", "a100_3g.40gb"),
        *("NVIDIA A10-4Q", "GRID A100-20C", "NVIDIA L40S-24Q", "RTX 4090 48GB", "H100 94GB"),
        "NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition",
    ],
)
def test_a_variant_or_a_part_of_a_device_is_not_taken_for_it(name):
    with pytest.raises(ValueError, match=r"no preset is a .*state its own memory"):
        cluster_of(name)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("A100", "write a100-40gb or a100-80gb "),
        ("NVIDIA GB10", "shares its memory with the host"),
        ("Quadro P5000", "unknown device"),
        ("Tesla V100S-PCIE-32GB", "start from v100-32gb"),
        ("v100l", "start from v100"),
        ("NVIDIA A100 80GB PCIe MIG 3g.40gb", "start from a100-pcie-80gb"),
        ("h10-80gb", "did you mean 'h100-80gb'"),
        ("", "unknown device"),
    ],
)
def test_a_refusal_says_why(name, message):
    with pytest.raises(ValueError, match=message):
        cluster_of(name)


def test_a_schedulers_name_without_a_preset_is_asked_about(cli, saved):
    launch = "torchrun --nproc_per_node 2 t.py --model_name_or_path gpt2 --output_dir o"
    script = saved(f"#SBATCH --gres=gpu:a100_3g.40gb:2\n{launch}\n", "job.sh")
    assert "Which device is a100_3g.40gb?" in cli("run", script).err
    assert cli("run", script, "--device", "a100-40gb").status == 0


@pytest.mark.parametrize(
    ("name", "gib"),
    {
        **{"a100-80gb": 79.25, "b200": 178.35, "l40s": 44.42, "NVIDIA A10G": 22.06},
        **{"NVIDIA L20": 44.4, "NVIDIA L40": 44.4, "NVIDIA RTX 6000 Ada Generation": 47.48},
        **{"NVIDIA RTX PRO 6000 Blackwell Server Edition": 94.97, "NVIDIA H200 NVL": 139.8},
        **{"NVIDIA H20-3e": 139.8, "NVIDIA GB300": 276.62, "AMD Instinct MI355X": 287.98},
    }.items(),
)
def test_capacities_are_what_pytorch_reports_when_it_runs_out(name, gib):
    assert cluster_of(name).device.memory == pytest.approx(gib * GIB)


def test_a_preset_has_its_vendors_figures_in_plain_units():
    """The figures are those of NVIDIA's sheets for the H100 SXM and the DGX H100."""
    cluster = cluster_of("h100-80gb", ranks=20)
    device = cluster.device
    peaks = device.peak_flops, device.fp32_flops, device.fp8_flops, device.int8_flops
    assert peaks == pytest.approx((989e12, 67e12, 1979e12, 1979e12), rel=0.001)
    assert (device.memory_bandwidth, device.pcie_bandwidth) == (3.35e12, 63e9)
    assert (cluster.intra_node.bandwidth, cluster.inter_node.bandwidth) == (450e9, 400e9)
    assert (cluster.host_memory, device.processors, cluster.fabric.nics) == (2048 * GIB, 132, 8)


def test_a_relatives_efficiency_is_scaled_by_the_best_products():
    """MI325X and MI300X have one peak, and their best products reach 784.9 and 668.4 TFLOP/s."""
    own, relative = (cluster_of(name).device for name in ("mi325x", "mi300x"))
    for key in ("matmul_efficiency", "attention_efficiency"):
        assert getattr(own, key) / getattr(relative, key) == pytest.approx(784.9 / 668.4)
    h800, h100 = (cluster_of(name).device for name in ("h800", "h100"))
    assert h800.matmul_efficiency == h100.matmul_efficiency


@pytest.mark.parametrize(
    ("precision", "said"), [("bf16-master", True), ("fp16-master", False), ("fp32", False)]
)
def test_a_run_says_when_its_device_has_no_bf16_units(precision, said):
    data = scenario(cluster={"device": "v100-32gb"}, training={"precision": precision})
    notes = zsim.simulate(data).to_dict(advice=False)["notes"]
    assert any("no bf16 units" in note for note in notes) == said


def test_the_reserve_leaves_what_real_allocators_got():
    """The largest `max_memory_reserved` among published runs that finished."""
    for name, gib in {"h100-80gb": 77.12, "rtx3090": 22.04}.items():
        device = cluster_of(name).device
        assert device.memory - device.reserve > gib * GIB


def test_every_relative_was_itself_measured_on_the_same_chip():
    for sheet in SHEETS.values():
        relative = SHEETS[sheet["relative"] or sheet["name"]]
        assert (relative["relative"], relative["chip"]) == ("", sheet["chip"])


@pytest.mark.parametrize(
    ("device", "said"),
    [("h800", True), ("h100-80gb", False), ({"preset": "h800", "matmul_efficiency": 0.5}, False)],
)
def test_a_run_says_when_its_device_borrows_constants(device, said):
    notes = zsim.simulate(scenario("gpt2", 2, {"device": device})).to_dict(advice=False)["notes"]
    assert any("measured on the h100-80gb" in note for note in notes) == said


def test_the_system_needs_some_of_the_hosts_memory():
    def verdict(**cluster):
        data = scenario("gpt2", 2, cluster, sharding="torch-zero")
        return zsim.simulate(data).verdict

    assert verdict(host_memory="8 GiB", host_reserve=0) == "fits"
    assert verdict(host_memory="8 GiB", host_reserve="7.9 GiB") == "out-of-memory"


def test_a_presets_rates_are_a_bursts_times_the_clock_that_lasts():
    kernels = KERNELS | {
        "hopper": {"matmul_efficiency": 0.8, "cudnn": 0.6, "flash2": 0.3, "flash3": 0.45}
    }

    def at(clock):
        run = SUSTAINED["every chip"] | {"sustained_clock": clock, "flash1_rate": 0.4}
        return device_of("h100-80gb", kernels, {"every chip": run})

    assert (at(0.5).matmul_efficiency, at(0.5).attention_efficiency) == (0.4, 0.3)
    assert (at(3).matmul_efficiency, at(3).attention_efficiency) == (1, 1)
    rates = {curve.implementation: curve.rate for curve in at(0.5).attention}
    assert rates == pytest.approx({"cudnn": 1, "flash1": 0.2, "flash2": 0.5, "flash3": 0.75})
    assert at(0.5).attention[0].implementation == "cudnn"


def test_what_a_device_lacks_is_zero():
    v100, b200 = cluster_of("v100-16gb"), cluster_of("b200")
    assert (v100.device.fp8_flops, v100.device.int8_flops, v100.intra_node.peers) == (0, 0, 0)
    assert (v100.device.fp8_needs_transposes, b200.device.fp8_needs_transposes) == (True, False)
    assert NODES["b200"].nvlink_domain == 0
