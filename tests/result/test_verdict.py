"""The byte inventory, and the verdict drawn from it."""

import pytest
from support import scenario

import zsim

COUNT = 10**9


@pytest.mark.parametrize(
    ("precision", "optimizer", "lines"),
    [
        (
            "bf16-master",
            "adamw",
            {"parameter": 2, "gradient": 2, "master": 4, "first moment": 4, "second moment": 4},
        ),
        (
            "bf16-true",
            "adam",
            {"parameter": 2, "gradient": 2, "first moment": 2, "second moment": 2},
        ),
        ("bf16-autocast", "sgd-momentum", {"parameter": 4, "gradient": 4, "momentum": 4}),
        ("fp32", "sgd", {"parameter": 4, "gradient": 4}),
    ],
)
def test_each_kind_of_state_is_its_own_line(precision, optimizer, lines):
    data = scenario(
        {"parameters": COUNT}, 1, training={"precision": precision}, optimizer=optimizer
    )
    live = zsim.simulate(data).memory.query("space == 'device'").set_index("category")
    assert dict(live.query("phase == 'update'").bytes / COUNT) == lines
    assert not any("moment" in category for category in live.query("phase == 'init'").index)


@pytest.mark.parametrize(
    ("memory", "verdict"),
    [(1099, "out-of-memory"), (1100, "tight"), (1199, "tight"), (1200, "fits")],
)
def test_reserve_and_margin(memory, verdict, cli, saved):
    """The peak is 1000 bytes: 32 parameters of 8, activations, and one new gradient of 4."""
    device = {"memory": f"{memory} B", "reserve": "100 B", "fragmentation": 0.1}
    training = {"precision": "fp32", "activation_memory": 740}
    path = saved(
        scenario({"parameters": 32}, 1, {"device": device}, training=training, optimizer="sgd")
    )
    run = cli("run", path, "--check")
    assert run.out.startswith(verdict)
    assert run.status == int(verdict != "fits")


def test_without_activation_sizes_the_answer_is_unknown(cli, saved):
    """DeepSpeed #4527."""
    run = cli("run", saved(scenario({"parameters": COUNT}, 8)), "--check")
    assert run.status == 1
    assert run.out.startswith("unknown")
    assert "GiB is left" in " ".join(run.out.split())


def test_a_shard_group_of_one_saves_nothing():
    """DeepSpeed #237."""
    data = scenario(
        {"parameters": 6e9}, 8, sharding={"shard_group": 1}, training={"activation_memory": 0}
    )
    result = zsim.simulate(data)
    assert set(result.ranks.resting_bytes) == {16 * 6 * 10**9}
    assert result.verdict == "out-of-memory"
    assert result.to_dict(advice=False)["device"]["first_overflow"] == {
        "step": 1,
        "phase": "update",
    }
