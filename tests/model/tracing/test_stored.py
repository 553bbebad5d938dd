"""Inventories that carry a trace or a config. Nothing here needs torch."""

import copy
import subprocess
import sys

import pytest
from support import DATA, layout_of, recording, scenario

import zsim
from zsim.model.readers import live

PATH = DATA / "formats/trace-v1.json"
STORED = recording("formats/trace-v1.json")
VOCAB, WIDTH, HEADS, LENGTH, BLOCKS = 512, 64, 4, 32, 2
GPT2 = recording("inventories.json.gz")["gpt2"]


def operators(model=STORED, **training):
    return zsim.simulate(scenario(model, training=training)).operators


def test_a_stored_trace_never_imports_torch():
    code = (
        "import sys, zsim; sys.modules['torch'] = None; "
        "print(zsim.simulate({'model': sys.argv[1], 'cluster': {'ranks': 2}}).verdict)"
    )
    run = subprocess.run([sys.executable, "-c", code, PATH], capture_output=True, text=True)
    assert run.stdout.strip() == "fits", run.stderr


@pytest.mark.parametrize("micro_batch", [1, 7])
@pytest.mark.parametrize(("precision", "width"), [("bf16-true", 2), ("fp32", 4)])
def test_one_trace_serves_any_micro_batch_and_precision(micro_batch, precision, width):
    table, tokens = operators(micro_batch=micro_batch, precision=precision), micro_batch * LENGTH
    flops = table.groupby("kind").flops.sum()
    assert flops["matmul"] == 2 * tokens * (BLOCKS * 6 * WIDTH**2 + WIDTH * VOCAB)
    assert flops["attention"] == BLOCKS * 4 * tokens * LENGTH * WIDTH
    # A block keeps its input, the norm's result and two statistics, queries, keys and values,
    # attention's result and a number for each head, and the result of relu.
    block = width * (7 * WIDTH + 2) + 4 * HEADS
    ends = width * (WIDTH + VOCAB) + 2 * 8
    assert table.saved_bytes.sum() == pytest.approx(tokens * (BLOCKS * block + ends), abs=16)


def test_recomputation_keeps_only_each_blocks_input():
    table = operators(micro_batch=4, precision="bf16-true", recompute="full")
    expected = 4 * LENGTH * (2 * ((BLOCKS + 1) * WIDTH + VOCAB) + 2 * 8)
    assert table.saved_bytes.sum() == pytest.approx(expected, abs=16)


def test_nothing_is_saved_below_the_first_trained_tensor():
    table = operators({"source": STORED, "frozen": ["embed.*", "blocks.*"]}, precision="bf16-true")
    assert table.saved_bytes.sum() == pytest.approx(LENGTH * (2 * (WIDTH + VOCAB) + 8), abs=16)


def test_adapters_add_their_own_products():
    adapted = operators({"source": STORED, "lora": {"rank": 4, "targets": "qkv"}})
    added = adapted.flops.sum() - operators().flops.sum()
    assert added == BLOCKS * 2 * LENGTH * 4 * (WIDTH + 3 * WIDTH)


@pytest.mark.parametrize("framework", ["ddp", "torch-zero", "fsdp", "deepspeed", "megatron"])
def test_every_framework_runs_a_trace(framework):
    training = {"recompute": "selective", "accumulation": 2, "attention": "unfused"}
    assert zsim.simulate(scenario(STORED, sharding=framework, training=training)).verdict == "fits"


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"training": {"sequence_length": 64}}, "holds for 32 only"),
        ({"training": {"inputs": {"decoder_length": 8}}}, "inputs of its sample"),
        ({"parallel": {"tensor": 2}}, "how a model is cut"),
        ({"parallel": {"pipeline": 2}}, "how a model is cut"),
    ],
)
def test_what_a_trace_cannot_tell_is_refused(sections, message):
    with pytest.raises(zsim.ScenarioError, match=message):
        zsim.simulate(scenario(STORED, **sections))


def test_a_setting_without_effect_is_named():
    result = zsim.simulate(scenario(STORED, training={"compile": True}))
    assert "not as fused or compiled" in result.gaps[0]["reason"]


def test_an_edited_or_later_trace_is_refused():
    wider, shorter, later = (copy.deepcopy(STORED) for _ in range(3))
    wider["params"][0]["shape"][0] *= 2
    shorter["trace"]["recordings"][0]["calls"].pop(3)
    later["trace"]["version"] = 2
    for inventory, message in ((wider, "changed"), (shorter, "changed"), (later, "upgrade")):
        with pytest.raises(zsim.ScenarioError, match=message):
            operators(inventory)


def test_a_built_in_family_takes_no_inputs():
    with pytest.raises(zsim.ScenarioError, match=r"training\.inputs\.image"):
        operators("gpt2", inputs={"image": [3, 8, 8]})


def gpt2_inventory(rename=str, without=(), extra=(), **config):
    rows = [
        {"name": rename(name), "shape": shape, "tied_to": tied_to and rename(tied_to)}
        for name, shape, tied_to in GPT2["params"]
        if name not in without
    ]
    return {"config": GPT2["config"] | config, "params": [*rows, *extra]}


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: f"module._orig_mod.{name}",
        lambda name: name.replace(".attn.", "._checkpoint_wrapped_module.attn."),
        lambda name: f"policy.{name}",
    ],
)
def test_wrappers_change_no_figure_and_keep_their_names(rename):
    settings = {"sharding": "megatron", "parallel": {"tensor": 2, "pipeline": 2}}
    wrapped, plain = (
        zsim.simulate(scenario(m, **settings)) for m in (gpt2_inventory(rename), "gpt2")
    )
    assert wrapped.ranks.equals(plain.ranks)
    assert rename("transformer.h.0.attn.c_proj.weight") in set(wrapped.parameters.name)


@pytest.mark.parametrize("is_base", [False, True])
def test_another_head_keeps_the_blocks_activations_without_torch(is_base, monkeypatch):
    monkeypatch.setattr(live, "is_available", lambda: False)
    inventory = gpt2_inventory(
        (lambda name: name.removeprefix("transformer.")) if is_base else str,
        without=["lm_head.weight"],
        extra=[] if is_base else [{"name": "score.weight", "shape": [2, 768]}],
    )
    tables = [operators(model) for model in (inventory, "gpt2")]
    other, plain = (t[t.module.str.contains(".h.", regex=False)].saved_bytes.sum() for t in tables)
    assert other == plain > 0
    assert "not a language model's" in layout_of(scenario(inventory)).job.remarks.gaps[0].reason


def test_tensors_that_the_config_lacks_leave_the_verdict_unknown(monkeypatch):
    monkeypatch.setattr(live, "is_available", lambda: False)
    inventory = gpt2_inventory(extra=[{"name": "transformer.h.3.adapter.weight", "shape": [8, 8]}])
    assert zsim.simulate(scenario(inventory)).verdict == "unknown"
