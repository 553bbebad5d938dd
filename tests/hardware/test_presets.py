"""Device presets: their names, capacities and notes."""

import pytest
from support import scenario

import zsim
from zsim.hardware.presets import SHEETS
from zsim.scenario.cluster import ClusterSection
from zsim.units import GIB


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
    ],
)
def test_a_device_is_found_by_the_name_that_its_driver_prints(name, preset):
    assert cluster_of(name).device.name == preset


@pytest.mark.parametrize("name", ["Tesla V100-PCIE-16GB", "A800 80GB PCIe", "NVIDIA L40", "A10G"])
def test_a_device_without_a_preset_is_not_taken_for_another(name):
    with pytest.raises(ValueError, match=r"no preset|unknown device"):
        cluster_of(name)


def test_capacities_are_what_pytorch_reports_when_it_runs_out():
    for name, gib in {"a100-80gb": 79.25, "b200": 178.35, "l40s": 44.42}.items():
        assert cluster_of(name).device.memory == pytest.approx(gib * GIB)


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
    notes = zsim.simulate(scenario("gpt2", 2, {"device": device})).to_dict()["notes"]
    assert any("measured on the h100-80gb" in note for note in notes) == said


def test_the_system_needs_some_of_the_hosts_memory():
    def verdict(**cluster):
        data = scenario("gpt2", 2, cluster, sharding="torch-zero")
        return zsim.simulate(data).verdict

    assert verdict(host_memory="8 GiB", host_reserve=0) == "fits"
    assert verdict(host_memory="8 GiB", host_reserve="7.9 GiB") == "out-of-memory"
