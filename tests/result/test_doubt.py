"""Gaps decide the verdict. The job holds 16 GB of state: a billion parameters at 16 bytes."""

import json

import pytest

import zsim

GB = 10**9


def job(memory, *gaps, activations=0, **more):
    device = {"preset": "h100-80gb", "memory": memory * GB, "reserve": 0, "fragmentation": 0.1}
    return {
        "model": {"params": [{"name": f"w{n}", "shape": [10**6, 10]} for n in range(100)]},
        "cluster": {"ranks": 1, "device": device},
        "training": {"precision": "fp32", "activation_memory": activations},
        "sharding": {"stage": 0},
        "gaps": [{"key": f"flag{n}", "reason": "it is odd"} | gap for n, gap in enumerate(gaps)],
    } | more


def activations(*sizes):
    return [{"training.activation_memory": size * GB} for size in sizes]


@pytest.mark.parametrize(
    ("memory", "verdicts"),
    [
        ("same", ["out-of-memory", "tight", "fits"]),
        ("less", ["unknown", "tight", "fits"]),
        ("more", ["out-of-memory", "unknown", "unknown"]),
        ("either", ["unknown", "unknown", "unknown"]),
    ],
)
def test_only_a_gap_that_points_across_the_limit_unsettles_the_verdict(memory, verdicts):
    results = [zsim.simulate(job(size, {"memory": memory})) for size in (15, 17, 40)]
    assert [result.verdict for result in results] == verdicts
    assert all("flag0" in [gap["key"] for gap in result.gaps] for result in results)


@pytest.mark.parametrize(
    ("gaps", "deciding"),
    [
        ([{"memory": "more", "extremes": activations(15)}], []),
        ([{"memory": "more", "extremes": activations(30)}], ["flag0"]),
        ([{"memory": "either", "extremes": activations(1, 30, 2)}], ["flag0"]),
        ([{"memory": "more", "at_most": 15 * GB}], []),
        ([{"memory": "more", "at_most": GB}, {"memory": "more", "at_most": 30 * GB}], ["flag1"]),
        ([{"memory": "more", "at_most": 15 * GB}] * 2, ["flag0", "flag1"]),
        ([{"memory": "more", "extremes": [{"parallel.tensor": 7}]}], ["flag0"]),
    ],
)
def test_bounded_gaps_are_tried_together_at_their_worst(gaps, deciding):
    figures = zsim.simulate(job(40, *gaps)).to_dict(advice=False)
    assert figures["deciding_gaps"] == deciding
    assert (figures["verdict"], figures["verdict_as_read"]) == (
        "unknown" if deciding else "fits",
        "fits",
    )


@pytest.mark.parametrize(("memory", "verdict"), [(15, "out-of-memory"), (20, "unknown")])
def test_a_crash_stands_if_the_least_need_crashes_too(memory, verdict):
    gap = {"memory": "less", "extremes": activations(0)}
    assert zsim.simulate(job(memory, gap, activations=30 * GB)).verdict == verdict


def test_state_that_is_tight_without_its_activations_is_unknown():
    assert zsim.simulate(job(17, activations=None)).verdict == "unknown"


def test_a_forgotten_unit_matters_only_if_the_size_meant_would():
    assert zsim.simulate(job(40, activations=5)).verdict == "fits"
    result = zsim.simulate(job(40, activations=70))
    assert result.verdict == "unknown"
    assert any("did you mean 70 GiB" in gap["reason"] for gap in result.gaps)


@pytest.mark.parametrize(
    "overrides",
    [{"training.micro_batch": 1}, {"training": {"micro_batch": 1, "activation_memory": 0}}],
)
def test_overriding_its_key_settles_a_gap(overrides):
    scenario = zsim.load(job(40, {"memory": "more", "settled_by": "training.micro_batch"}))
    assert zsim.simulate(scenario.replace({"training.accumulation": 2})).verdict == "unknown"
    assert zsim.simulate(scenario.replace(overrides)).verdict == "fits"


def test_every_command_shows_a_gap_and_takes_ignore(cli, tmp_path):
    gaps = [{"memory": "more"}, {"memory": "more", "key": "--own-flag"}]
    (file := tmp_path / "job.json").write_text(json.dumps(job(40, *gaps, ignore="flag0")))
    for command in ("run", "checkpoint", "compare", "plan"):
        screen = " ".join(cli(command, file).out.split())
        assert screen.startswith("unknown"), command
        assert "--own-flag (may need more): it is odd. If you know" in screen
        assert "flag0" not in screen
        assert cli(command, file, "--ignore", "own_flag").out.startswith("fits")
    assert cli("run", file, "--check").status == 1


def test_the_first_line_says_what_it_needs_of_an_assumed_host(cli, tmp_path):
    """Four bytes of 70.55 billion parameters on each of four ranks are 1.03 TiB."""
    start = "checkpoint: {start: every-rank, start_dtype: fp32}"
    (file := tmp_path / "job.yaml").write_text(f"model: llama-3-70b\nsharding: fsdp\n{start}")
    screen = " ".join(
        cli("run", file, "--ranks", 64, "--set", "cluster.ranks_per_node=4").out.split()
    )
    assert "The device is assumed to be h100-80gb. A node needs 1.03 TiB; its host" in screen
