"""The unsharded reference against real torch.optim, and LAMB against its definition."""

import numpy as np
import pytest
from support import inventory, recording, scenario

import zsim
from zsim.simulation.prepare import prepare
from zsim.verification.problem import ToyProblem, UnshardedRun

RECORDED = recording("optimizers.json")


def reference_for(shapes, **optimizer):
    data = scenario(inventory(*shapes), optimizer=optimizer, training={"precision": "fp16-master"})
    return UnshardedRun(ToyProblem(prepare(zsim.load(data))))


@pytest.mark.parametrize("name", RECORDED["runs"])
def test_follows_torch(name):
    groups = [{"match": f"p{i}.*", **group} for i, group in enumerate(RECORDED["groups"])]
    reference = reference_for(RECORDED["shapes"], name=name, groups=groups, clip_norm=1.0)
    reference.master[:] = RECORDED["runs"][name]["start"]
    for step in RECORDED["runs"][name]["steps"]:
        reference.update(np.array(step["gradient"]))
        np.testing.assert_allclose(reference.master, step["weights"], rtol=1e-12)
        assert reference.loss_scale == step["scale"]


def test_lamb_moves_each_tensor_by_the_rate_times_its_own_norm():
    """The trust ratio gives the update the weights' norm."""
    reference = reference_for([(3, 4), 5], name="lamb", lr=0.1)
    before = reference.master.copy()
    reference.update(np.linspace(-1, 2, 17))
    for part in (slice(0, 12), slice(12, 17)):
        moved = np.linalg.norm((reference.master - before)[part])
        assert moved == pytest.approx(0.05 * np.linalg.norm(before[part]), rel=1e-12)  # Warm-up.
