"""What users stored with an earlier release opens, whole."""

import pytest
from support import DATA

import zsim

V1 = DATA / "formats/v1"


@pytest.mark.parametrize("inventory", ["inventory.json", "inventory.csv"])
def test_version_one(inventory):
    result = zsim.simulate(zsim.load(V1 / "scenario.yaml", {"model.source": inventory}))
    assert list(result.ranks.owned_elements) == [30, 10 + 16]
    assert list(result.parameters.group) == [0, 1, 1]
    assert list(result.parameters.trainable) == [True, True, False]
    assert result.parameters.aliases[0] == ("head.weight",)
    assert {"resume", "export"} < set(result.memory.phase)


def test_a_version_one_calibration():
    cluster = {"calibration": str(V1 / "calibration.yaml"), "ranks": 2}
    assert zsim.collective_time(cluster, "broadcast", 10**9) == pytest.approx(11e-6 + 1 / 50)


def test_a_version_two_map():
    job = {
        "model": {"params": [{"name": f"blocks.{i}.weight", "shape": [4, 4]} for i in range(2)]},
        "cluster": {"ranks": 2},
        "sharding": {"partition": str(DATA / "formats/map-v2.json")},
    }
    assert list(zsim.simulate(job).ranks.owned_elements) == [11, 5 + 16]
