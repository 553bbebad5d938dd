"""Saves, resumes and state dicts against what accelerate, PyTorch and DeepSpeed really held."""

import numpy as np
import pytest
from support import inventory, recording, scenario

import zsim
from zsim.checkpointing.formats import bytes_read
from zsim.simulation.run import simulate

CASES = recording("frameworks/resumes.json")["cases"]
RANKS, LAYER = 4, 1000 * 1000
WEIGHTS = 12 * LAYER * 4
NOISE = 500_000
"""The most by which one process's resident memory strays from its tensors: half the least chunk."""


def recorded(case, *keys):
    values = CASES[case]
    for key in keys:
        values = [value[key] for value in values]
    return np.array(values)


def job(sharding, ranks=RANKS, device="cpu", frozen=0, precision="fp32", **checkpoint):
    """Return the recorder's twelve layers, each a block of its own."""
    model = inventory(*[(1000, 1000)] * 12, frozen=range(frozen))
    for index, tensor in enumerate(model["params"]):
        tensor["name"] = f"layers.{index}.weight"
    training = {"sequence_length": 2, "activation_memory": 0, "precision": precision}
    cluster = {"device": device}
    return scenario(
        model, ranks, cluster, sharding=sharding, training=training, checkpoint=checkpoint
    )


def peak(data, phase, space="device"):
    phases = {row["phase"]: row for row in zsim.checkpoint(data)["phases"]}
    return phases[phase][space]["peak_bytes"]


@pytest.mark.parametrize(("framework", "case"), [("fsdp", "fsdp2"), ("fsdp1", "fsdp1")])
class TestAcceleratesFullStateDicts:
    def test_the_save(self, framework, case):
        """gloo gathers into a buffer of its own, so the real ranks hold up to two layers more."""
        ranks = zsim.simulate(job(framework, mode="consolidated")).ranks
        beyond = recorded(case, "save", "peak") - (
            ranks.checkpoint_peak_bytes - ranks.resting_bytes
        )
        assert (beyond > -NOISE).all()
        assert (beyond < 2 * 4 * LAYER + NOISE).all()

    def test_who_reads_what(self, framework, case):
        outcome = simulate(zsim.load(job(framework, mode="consolidated")))
        chosen = outcome.checkpoint_format
        read = bytes_read(chosen, chosen.of(outcome.layouts))
        np.testing.assert_allclose(read, recorded(case, "read"), rtol=1e-3)

    def test_the_resume(self, framework, case):
        """The new job starts with its shard of the weights."""
        extra = peak(job(framework, mode="consolidated"), "resume") - WEIGHTS // RANKS
        assert extra == pytest.approx(recorded(case, "resume", "peak").max(), rel=0.04)

    def test_a_state_dict_on_every_device(self, framework, case):
        """gloo's own buffer holds one layer more."""
        data = job(framework, export="every-device")
        extra = peak(data, "export") - 3 * WEIGHTS // RANKS
        assert recorded(case, "state_dict", "kept") == pytest.approx(WEIGHTS, abs=NOISE)
        assert WEIGHTS <= extra < recorded(case, "state_dict", "peak").min() + NOISE
        assert extra > recorded(case, "state_dict", "peak").max() - 4 * LAYER - NOISE


@pytest.mark.parametrize("framework", ["fsdp", "fsdp1"])
@pytest.mark.parametrize("saved_on", [1, 2, 3, 4])
def test_a_distributed_checkpoint_is_read_in_whole_chunks(framework, saved_on):
    """The recording is of FSDP2's weights; Adam's two moments lie in the same chunks."""
    old = simulate(zsim.load(job(framework, saved_on, mode="sharded")))
    data = job(framework, device="h100-80gb", mode="sharded", resume="host")
    new = simulate(zsim.load(data), resumes_from=old.layouts)
    chosen, case = new.checkpoint_format, f"saved_on_{saved_on}"
    assert (
        bytes_read(chosen, chosen.of(new.layouts), old.layouts) == 3 * recorded(case, "read")
    ).all()
    node = new.verdict_in(("resume",)).host.point.bytes
    assert node == 2 * recorded(case, "largest").sum()
    assert node == pytest.approx(recorded(case, "peak").sum(), abs=RANKS * NOISE)


@pytest.mark.parametrize("way", ["host", "device"])
def test_the_state_that_zero_redundancy_optimizer_trains_on_with(way):
    fresh = job("torch-zero", device="h100-80gb", resume="none")
    resumed = job("torch-zero", device="h100-80gb", resume=way)
    more = recorded("zero", way) - recorded("zero", "trained")
    assert peak(resumed, "training") - peak(fresh, "training") == more.max()
    notes = zsim.simulate(resumed).to_dict(advice=False)["notes"]
    assert any("second copy" in note for note in notes) == (way == "host")


def test_the_blocks_that_fsdp1_pins():
    """Half of the layers are frozen. The others have two moments, which are not pinned."""
    sharding = {"framework": "fsdp1", "options": {"cpu_offload": True}}
    ranks = zsim.simulate(job(sharding, device="h100-80gb", frozen=6)).ranks
    pinned = sum(2 ** int(np.ceil(np.log2(size))) for size in CASES["pinned"][0])
    assert ranks.checkpoint_host_peak_bytes[1] == pinned + WEIGHTS // RANKS


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("case", ["save", "save_without_frozen"])
def test_the_frozen_weights_that_deepspeed_copies_to_the_host(stage, case):
    sharding = {"framework": "deepspeed", "stage": stage}
    data = job(sharding, RANKS, "h100-80gb", 6, "bf16-master")
    data["checkpoint"] = {"exclude_frozen_parameters": case != "save"}
    rows = zsim.simulate(data).memory.query("phase == 'save' and space == 'host'")
    held = rows.groupby("rank").bytes.sum().reindex(range(RANKS), fill_value=0)
    one_moment = 6 * LAYER * 4 // RANKS
    assert (held[1:] == np.maximum(recorded(f"stage_{stage}", case), one_moment)[1:]).all()


def test_stage_threes_gather_at_each_save():
    zero = {"stage": 3, "stage3_gather_16bit_weights_on_model_save": True}
    sharding = {"framework": "deepspeed", "options": {"zero_optimization": zero}}
    data = job(sharding, RANKS, "h100-80gb", 6, "bf16-master", gather_on_save=True)
    assert zsim.simulate(data).ranks.checkpoint_host_peak_bytes[0] == CASES["stage_3"][0]["gather"]
