"""Frozen, quantized and adapted weights. Byte counts were measured with bitsandbytes and PEFT."""

import pytest
from support import inventory, recording, scenario, steady_collectives

import zsim
from zsim.frameworks.registry import FRAMEWORKS

LLAMA = {"layers": 2, "hidden": 256, "heads": 4, "ffn": 512, "vocab": 1024, "gated_mlp": True}
MATRICES = 2 * (4 * 256 * 256 + 3 * 256 * 512)
REST = 2 * 1024 * 256 + 5 * 256
ADAPTERS = 2 * 8 * (4 * 512 + 3 * 768)
NF4_SCALES = MATRICES // 16 + 14 * 64
ZERO = {
    stage: {"zero_optimization": {"stage": stage}, "bf16": {"enabled": True}} for stage in range(4)
}


def lora(source=LLAMA, dtype=None, **model):
    return {"source": source, "lora": {"rank": 8, "dtype": dtype}, **model}


def held(result, phase, *categories):
    rows = result.memory.query("rank == 0 and space == 'device' and phase == @phase")
    return rows[rows.category.isin(categories)].bytes.sum()


def deepspeed(stage):
    return {"framework": "deepspeed", "options": ZERO[stage]}


@pytest.mark.parametrize(
    ("stored", "measured"),
    [
        ({"frozen_dtype": "nf4"}, 2_359_360),
        ({"frozen_dtype": "nf4", "double_quantization": True}, 2_164_804),
        ({"frozen_dtype": "int8"}, 4096 * 1024 + 4 * 1024),
        ({"frozen_dtype": "float16"}, 2 * 4096 * 1024),
    ],
)
def test_bytes_of_one_matrix(stored, measured):
    model = {"source": inventory((1024, 4096), 10, frozen=[0]), **stored}
    result = zsim.simulate(scenario(model, 1, sharding="ddp"))
    assert held(result, "init", "parameter") == measured + 4 * 10


@pytest.mark.parametrize(("unquantized", "width"), [(None, 2), ("fp32", 4)])
def test_the_embedding_the_head_and_norms_stay_floats(unquantized, width):
    model = lora(frozen_dtype="nf4", unquantized_dtype=unquantized)
    result = zsim.simulate(scenario(model, 1, sharding="ddp"))
    expected = MATRICES // 2 + NF4_SCALES + width * REST + 4 * ADAPTERS
    assert held(result, "init", "parameter") == expected


def test_stacked_experts_and_their_router_are_not_quantized():
    job = scenario(lora("mixtral-8x7b", frozen_dtype="nf4"), 1, sharding="ddp")
    assert any(
        "97% of the frozen" in note for note in zsim.simulate(job).to_dict(advice=False)["notes"]
    )


@pytest.mark.parametrize("sharding", ["fsdp", "fsdp1", {"stage": 3, "partition": "rows"}])
def test_packed_weights_are_sharded_and_gathered_packed_and_scales_stay_whole(sharding):
    job = scenario(lora(frozen_dtype="nf4"), sharding=sharding, training={"precision": "bf16-true"})
    result, whole = zsim.simulate(job), MATRICES // 2 + 2 * (REST + ADAPTERS)
    at_start = result.memory.query("phase == 'init' and category == 'parameter'")
    assert at_start.bytes.sum() == whole + 4 * NF4_SCALES
    calls = steady_collectives(result).query("phase == 'forward' and op == 'all_gather'")
    # Generic prefetches the head for backward as forward ends.
    assert whole <= calls.bytes.sum() <= whole + REST + 2 * 256


def test_zero_three_holds_a_quantized_model_whole_before_it_cuts_it():
    job = zsim.load(scenario(lora(frozen_dtype="nf4"), 64, sharding=deepspeed(3)))
    small = {"reduce_bucket_size": 1, "param_persistence_threshold": 0}
    job = job.replace({f"sharding.options.zero_optimization.{k}": v for k, v in small.items()})
    result, whole = zsim.simulate(job), MATRICES // 2 + 2 * (REST + ADAPTERS)
    assert held(result, "init", "parameter") == whole
    assert held(result, "update", "parameter") == whole // 64 + NF4_SCALES


@pytest.mark.parametrize(
    ("precision", "dtype", "per_element"),
    [
        ("bf16-true", "fp32", 16),
        ("bf16-master", "fp32", 16),
        ("bf16-autocast", "bf16", 8),
        ("bf16-true", None, 8),
    ],
)
@pytest.mark.parametrize("framework", ["ddp", "torch-zero", "generic"])
def test_adapters_keep_their_gradients_and_moments_in_their_own_dtype(
    framework, precision, dtype, per_element
):
    job = scenario(lora(dtype=dtype), 1, sharding=framework, training={"precision": precision})
    kinds = "parameter", "master", "gradient", "first moment", "second moment"
    assert held(zsim.simulate(job), "update", *kinds) == (
        2 * (MATRICES + REST) + per_element * ADAPTERS
    )


@pytest.mark.parametrize("sharding", [deepspeed(0), "megatron"])
def test_deepspeed_and_megatron_cast_every_float(sharding):
    plain = zsim.simulate(scenario(lora(), sharding=sharding))
    wide = zsim.simulate(scenario(lora(dtype="fp32", frozen_dtype="fp32"), sharding=sharding))
    assert wide.ranks.equals(plain.ranks)
    assert any(
        "casts the whole model to bf16" in note for note in wide.to_dict(advice=False)["notes"]
    )


def test_fsdp_stores_an_fp32_base_as_it_is_and_gathers_it_in_16_bits():
    narrow, wide = (
        zsim.simulate(scenario(lora(frozen_dtype=dtype), sharding="fsdp"))
        for dtype in ("bf16", "fp32")
    )
    assert held(wide, "init", "parameter") == 4 * (MATRICES + REST) // 4
    assert held(narrow, "init", "parameter") == 2 * (MATRICES + REST) // 4
    assert list(steady_collectives(wide).bytes) == list(steady_collectives(narrow).bytes)


def test_lora_on_70_billion_parameters_fits_four_cards():
    job = scenario(lora("llama-3-70b"), 4, {"device": "a100-80gb"}, sharding="fsdp")
    assert zsim.simulate(job | {"training": {"recompute": "full"}}).verdict == "fits"


def test_a_four_bit_product_saves_nothing_and_unpacks_its_matrix_in_both_passes():
    floats, packed = (
        zsim.simulate(scenario(lora(frozen_dtype=dtype), 1)).operators for dtype in ("bf16", "nf4")
    )
    assert packed.saved_bytes.sum() == floats.saved_bytes.sum()
    assert packed[packed.name == "dequantize"]["count"].sum() == 14
    for seconds in ("forward_seconds", "backward_seconds"):
        assert packed[seconds].sum() > floats[seconds].sum()


@pytest.mark.parametrize(
    ("model", "settings", "trainable"),
    [
        ("mixtral-8x7b", {}, 359_665_664),
        ("mixtral-8x7b", {"targets": ["w1", "w2", "w3", "gate"]}, 346_034_176),
        ("qwen3-30b-a3b", {"targets": ["gate_proj", "up_proj", "down_proj"]}, 981_467_136),
        ("gpt-oss-20b", {}, 7_962_624),
        ("gpt-oss-20b", {"target_parameters": ["mlp.experts.down_proj"]}, 78_741_504),
    ],
)
def test_adapters_on_stacked_experts_count_as_in_peft(model, settings, trainable):
    job = scenario({"source": model, "lora": {"rank": 16, **settings}}, 1, sharding="ddp")
    assert zsim.simulate(job).parameters.query("trainable").elements.sum() == trainable


def test_adapters_are_cut_with_the_matrices_that_they_adapt():
    source = LLAMA | {"experts": 4, "experts_per_token": 2}
    model = {"source": source, "lora": {"rank": 8, "targets": ["o_proj", "down_proj"]}}
    job = scenario(model, sharding="megatron", parallel={"tensor": 2, "expert": 2})
    bare = zsim.simulate(job | {"model": source}).ranks.parameter_elements[0]
    output, experts = 8 * (256 // 2 + 256), 4 // 2 * 8 * (512 // 2 + 256)
    assert zsim.simulate(job).ranks.parameter_elements[0] - bare == 2 * (output + experts)


@pytest.mark.parametrize(
    ("quantization", "same_as"),
    [
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, {"frozen_dtype": "int8"}),
        (
            {
                "quant_method": "bitsandbytes",
                "load_in_4bit": True,
                "bnb_4bit_use_double_quant": True,
            },
            {"frozen_dtype": "nf4", "double_quantization": True},
        ),
        ({"quant_method": "awq", "bits": 4}, {"frozen_dtype": "nf4"}),
        ({"quant_method": "gptq", "bits": "4", "load_in_8bit": "false"}, {"frozen_dtype": "nf4"}),
        ({"quant_method": "fp8", "fmt": "e4m3"}, {}),
    ],
)
def test_a_quantized_config_decides_the_frozen_dtype_and_says_so(quantization, same_as, saved):
    config = recording("inventories.json.gz")["gpt2"]["config"]
    path = str(saved(config | {"quantization_config": quantization}, "config.json"))
    read = zsim.simulate(scenario(lora(path), 1))
    assert read.ranks.equals(zsim.simulate(scenario(lora("gpt2", **same_as), 1)).ranks)
    assert any("quantized" in note for note in read.to_dict(advice=False)["notes"])


def test_wrapping_a_model_again_keeps_its_frozen_dtype():
    model = lora(frozen_dtype="nf4")
    once, twice = (zsim.simulate(scenario(m)).ranks for m in (model, {"source": model}))
    assert once.equals(twice)


@pytest.mark.parametrize(("stage", "copies"), [(0, 1), (1, 1), (2, 2), (3, 1)])
def test_deepspeed_saves_frozen_weights_and_in_stage_two_twice(stage, copies):
    files = zsim.checkpoint(scenario(lora(), sharding=deepspeed(stage)))["files"]
    assert sum(files["frozen_bytes"]) == copies * 2 * (MATRICES + REST)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_save_has_the_scales_too_or_no_frozen_weights_at_all(framework):
    job = scenario(lora(frozen_dtype="nf4"), sharding=framework)
    without = job | {"checkpoint": {"exclude_frozen_parameters": True}}
    # Each matrix has a code book, and Megatron's qkv_proj and gate_up_proj leave 4 of a block's 7.
    scales = MATRICES // 16 + 2 * 4 * 64 if framework == "megatron" else NF4_SCALES
    assert sum(zsim.checkpoint(job)["files"]["frozen_bytes"]) == MATRICES // 2 + scales + 2 * REST
    assert sum(zsim.checkpoint(without)["files"]["frozen_bytes"]) == 0


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"source": LLAMA, "frozen_dtype": "nf4"}, "cannot be trained"),
        ({"source": LLAMA, "frozen": ["*norm*"], "frozen_dtype": "int8"}, "there are none"),
        (lora(frozen_dtype="nf5"), "nf4"),
        (lora(double_quantization=True), "frozen_dtype: nf4"),
        (lora(unquantized_dtype="fp32"), "nf4 or int8"),
        ({"source": "mixtral-8x7b", "lora": {"rank": 8, "targets": ["w1"]}}, "other part"),
    ],
)
def test_what_makes_no_sense_is_refused_by_name(model, message):
    with pytest.raises(zsim.ScenarioError, match=message):
        zsim.simulate(scenario(model))


def test_upcast_tensors_keep_fp32_gradients_and_moments():
    """axolotl 0.19 rested at 21,658,703,364 bytes on a mock of CUDA, without gradients."""
    dtypes = dict.fromkeys(("parameter", "gradient", "moments", "autocast"), "bf16")
    model = {"source": "llama-3.2-3b", "upcast": ["*embed_tokens*", "*norm*"]}
    scenario = {"model": model, "cluster": {"ranks": 1}, "training": {"precision": dtypes}}
    rows = zsim.simulate(scenario | {"sharding": "ddp"}).memory
    held = rows.query("phase == 'update' and space == 'device'").set_index("category").bytes
    assert held["gradient"] == held["parameter"]
    assert held.drop("gradient").sum() == pytest.approx(21_658_703_364, rel=0.001)
