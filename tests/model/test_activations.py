"""Families and their activations, against what transformers builds and autograd really holds."""

import json

import pytest
from support import recording, scenario

import zsim
from zsim.model.families import FAMILIES
from zsim.simulation.run import layouts_of

RECORDED = recording("activations.json.gz")


@pytest.fixture
def config_of(tmp_path):
    def write(family):
        (tmp_path / "config.json").write_text(json.dumps(RECORDED["families"][family]["config"]))
        return str(tmp_path)

    return write


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"kimi_k2"}))
def test_names_shapes_order_and_ties(family, config_of):
    table = zsim.simulate(scenario(config_of(family))).parameters
    ours = [[row.name, list(row.shape), list(row.aliases)] for row in table.itertuples()]
    assert ours == RECORDED["families"][family]["tensors"]


@pytest.mark.parametrize("case", RECORDED["cases"], ids=lambda c: "-".join(map(str, c.values())))
def test_held_bytes_are_within_two_percent(case, config_of):
    stored = "bf16" if case["precision"] == "bf16-true" else "fp32"
    model = {"source": config_of(case["family"]), "frozen_dtype": stored}
    if case["frozen"]:
        names = (name for name, *_ in RECORDED["families"][case["family"]]["tensors"])
        model["frozen"] = [name for name in names if "q_proj" not in name]
    training = {key: case[key] for key in ("precision", "attention", "recompute")}
    training |= {key: RECORDED[key] for key in ("micro_batch", "sequence_length")}
    if "vision_config" in RECORDED["families"][case["family"]]["config"]:
        training["inputs"] = {"image": RECORDED["image"]}
    (layout,) = layouts_of(zsim.load(scenario(model, training=training)))
    held = sum(segment_pass.memory.saved.bytes for segment_pass in layout.job.chunks[0].forward)
    assert held / case["bytes"] == pytest.approx(1, abs=0.02)


def test_activations_rise_through_forward_and_are_gone_between_steps():
    def ranks(**training):
        return zsim.simulate(scenario("gpt2", training={"micro_batch": 8} | training)).ranks

    plain, none = ranks(), ranks(activation_memory=0)
    assert (plain.resting_bytes == none.resting_bytes).all()
    peaks = [ranks(recompute=r).steady_peak_bytes[0] for r in ("full", "selective", "none")]
    assert none.steady_peak_bytes[0] < peaks[0] < peaks[1] < peaks[2]


@pytest.mark.parametrize(
    ("sequence", "attention", "per_token_and_width"),
    [
        (False, "flash", 8 + 24 / 4),
        (True, "flash", 32 / 4),
        (True, "unfused", (32 + 2 * 16 * 2048 / 1024) / 4),
    ],
)
def test_a_megatron_block_keeps_what_korthikanti_counts(sequence, attention, per_token_and_width):
    """Table 2 of Korthikanti et al. 2022, for four tensor ranks and without dropout."""
    job = scenario(
        {"layers": 2, "hidden": 1024, "heads": 16, "vocab": 1024, "positions": 2048},
        sharding="megatron",
        parallel={"tensor": 4, "sequence": sequence},
        training={"attention": attention},
    )
    rows = zsim.simulate(job).operators
    kept = rows.saved_bytes[rows.module.str.startswith("model.layers")].sum()
    assert kept == pytest.approx(2 * 2048 * 1024 * per_token_and_width, rel=0.01)
