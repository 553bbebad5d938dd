"""A job's allocator stays with it, however its device is named."""

from pathlib import Path

import pytest

from zsim.jobfiles.draft import Draft
from zsim.scenario.loading import Scenario


@pytest.mark.parametrize(
    "overrides",
    [
        {"cluster.device": "h200"},
        {"cluster.device": {"preset": "h200", "reserve": 0}},
        {"cluster.device.preset": "h200"},
    ],
)
def test_another_device_keeps_the_allocator(overrides):
    draft = Draft()
    values = {"model.source": "gpt2", "cluster.ranks": 8, "cluster.device.allocator": "expandable"}
    for key, value in (values | {"cluster.device": "h100-80gb"}).items():
        draft.put(key, value, "read from a test")
    device = Scenario(draft.data(Path())).replace(overrides).settings.cluster.build().device
    assert (device.name, device.allocator) == ("h200", "expandable")
