"""Hybrids and vision-language models, against recordings and the fused kernels' own source."""

import math
from pathlib import Path

import pytest
from support import layout_of, recording, scenario

import zsim
from zsim.hardware.presets import NODES
from zsim.model.images import Patching
from zsim.model.operators.recurrences import GatedDeltaRule
from zsim.model.precision import Precision
from zsim.model.presets import PRESETS
from zsim.model.profile import profiles_of
from zsim.model.readers.sources import load_model
from zsim.model.tape import LayerCollective, Tape, Value
from zsim.model.tensors import elements_of
from zsim.model.timing import KernelTimer
from zsim.model.workload import Inputs, Workload

FAMILIES = recording("activations.json.gz")["families"]
BF16 = Precision.model_validate("bf16-true")
IMAGE = {"image": [3, 64, 64]}


def small(family, **changes):
    return FAMILIES[family]["config"] | changes


def kept_by_token(model, module, **training):
    """The bytes that a token leaves in the first block's mixer, outside its projections."""
    workload = Workload(1024, 1, BF16, **training)
    first = profiles_of(load_model(model, Path()), workload)[1]
    return sum(line.saved for line in first.lines if line.module in module) / 1024


@pytest.mark.parametrize("case", recording("current_steps.json"), ids=lambda case: case["model"])
def test_recorded_steps(case):
    name = case["model"]
    source = PRESETS[name[:-5]].config["text_config"] if name.endswith("-text") else name
    model = {"source": source, "frozen": case.get("frozen", []), "lora": case.get("lora")}
    training = {key: case[key] for key in ("sequence_length", "micro_batch", "recompute")}
    training["inputs"] = {key: case[key] for key in ("image", "images") if key in case}
    training |= {
        "precision": BF16,
        "attention": {"sdpa": "flash"}.get(case["attention"], "unfused"),
    }
    result = zsim.simulate(scenario(model, 1, training=training, optimizer="sgd", sharding="ddp"))
    table, rank = result.operators, result.ranks.iloc[0]
    assert result.parameters.elements.sum() == case["parameters"]
    assert result.trainable_parameters == case["trainable_parameters"]
    products = table.flops[table.kind.isin(["matmul", "recurrence"])].sum()
    assert products == pytest.approx(case["matmul_flops"], rel=0.002)
    assert table.saved_bytes.sum() == pytest.approx(case["saved_bytes"], rel=0.01)
    peak = rank.steady_peak_bytes - rank.resting_bytes
    assert peak == pytest.approx(case["peak_with_gradients_bytes"], rel=0.02)


@pytest.mark.parametrize(
    ("name", "published"),
    [("4b", 4_300_079_472), ("12b", 12_187_325_040), ("27b", 27_432_406_640)],
)
def test_gemma_3_with_its_tower_has_the_published_count(name, published):
    assert elements_of(load_model(f"gemma-3-{name}-vision", Path()).tensors) == published


@pytest.mark.parametrize(
    "training",
    [
        {"kernels": "fused"},
        {"recurrence": "fused"},
        {"kernels": "fused", "eager_kernels": frozenset({"norm"})},
    ],
)
def test_fused_recurrences_save_what_their_source_says(training):
    """flash-linear-attention and mamba, with the convolution's input and the eager gated norm."""
    mixer = [f"linear_attn{part}" for part in ("", ".conv1d", ".norm", ".in_proj_qkv")]
    text = PRESETS["qwen3.5-35b-a3b"].config["text_config"]
    delta_net = kept_by_token(text, mixer, **training)
    assert delta_net == pytest.approx(20_800 + 16_384 + 73_856, rel=0.003)
    mixer = [f"mixer{part}" for part in ("", ".conv1d", ".norm", ".in_proj")]
    assert kept_by_token("nemotron-3-nano-30b-a3b", mixer, **training) == 28_832


def test_neither_liger_nor_compiling_fuses_a_recurrence_by_itself():
    for training in ({"compile": True}, {"kernels": "fused", "recurrence": "eager"}):
        assert kept_by_token("nemotron-3-nano-30b-a3b", ["mixer"], **training) > 10 * 28_832


@pytest.mark.parametrize(
    ("batch", "length", "heads", "size", "forward", "both"),
    [
        (1, 8192, 96, 128, 1.265, 4.738),
        (2, 16384, 16, 128, 1.029, 3.616),
        (4, 4096, 64, 128, 1.581, 5.964),
        (8, 2048, 32, 256, 1.831, 8.644),
    ],
)
def test_the_fused_delta_rule_takes_its_published_time(batch, length, heads, size, forward, both):
    """One rate is fitted to these milliseconds, from flash-linear-attention's README."""
    parameters = {name: Value((heads,), "bf16") for name in ("A_log", "dt_bias")}
    tape = Tape(parameters, Workload(length, batch, BF16, recurrence="fused"))
    rule = GatedDeltaRule(module="", inputs=(), outputs=(), key_dim=size, value_dim=size)
    rule.run(tape, *(Value((batch * length, n * heads), "bf16") for n in (3 * size, 1, 1)))
    device = next(node.device for name, node in NODES.items() if name.startswith("gb200"))
    timer, node = KernelTimer(device, 0), tape.nodes[-1]
    assert timer.seconds(node.work) == pytest.approx(forward / 1e3, rel=0.15)
    assert timer.seconds(node.work + node.gradients[0].work) == pytest.approx(both / 1e3, rel=0.15)


def on_a_mesh(model, **parallel):
    training = {"sequence_length": 256, "accumulation": 2}
    training |= {"inputs": IMAGE} if "vision_config" in model else {}
    return scenario(model, 8, sharding="megatron", parallel=parallel, training=training)


def forward_collectives(job, axis):
    first = profiles_of(job.model, job.workload)[1]
    work = (item for call in first.forward for item in call.work)
    return [(w.op, w.bytes) for w in work if isinstance(w, LayerCollective) and w.axes == (axis,)]


def test_context_ranks_trade_tokens_for_heads_as_megatrons_do():
    """DeltaNet sends one piece, and Mamba five, whose two groups each go to two ranks."""
    job = layout_of(on_a_mesh(small("qwen3_5_text"), context=2)).job
    own = 2 * 256 // 2
    sizes = [own * (2 * 2 * 16 + 2 * 4 * 32 + 2 * 4), own * 4 * 32]
    assert forward_collectives(job, "context") == [("all_to_all", size) for size in sizes]
    job = layout_of(on_a_mesh(small("nemotron_h"), context=4)).job
    sizes = [2 * 256 // 4 * width for width in (128, 128, 4 * 24, 4 * 24, 8, 128)]
    assert forward_collectives(job, "context") == [("all_to_all", size) for size in sizes]


def test_tensor_ranks_split_a_mixer_by_heads():
    job = layout_of(on_a_mesh(small("nemotron_h"), tensor=2)).job
    assert [op for op, _ in forward_collectives(job, "tensor")] == ["all_gather", "reduce_scatter"]
    mixer = [t for t in job.model.tensors if t.name.startswith("model.layers.0.mixer")]
    assert len(mixer) == 8
    assert all(2 * t.elements == math.prod(t.whole_shape) for t in mixer)


@pytest.mark.parametrize(
    ("family", "parallel", "message"),
    [
        ("qwen3_5_text", {"tensor": 2, "context": 2}, "cannot split DeltaNet's key heads evenly"),
        ("nemotron_h", {"tensor": 4}, "cannot share Mamba's 2 groups"),
    ],
)
def test_heads_that_do_not_divide_are_refused(family, parallel, message):
    with pytest.raises(zsim.ScenarioError, match=message):
        zsim.simulate(on_a_mesh(small(family), **parallel))


def test_a_tower_lies_whole_on_the_first_stage():
    model = small("qwen2_5_vl")
    result = zsim.simulate(on_a_mesh(model, tensor=2, pipeline=2, layers=[1, 2]))
    sizes = result.parameters.set_index("name").elements
    tower = sizes[sizes.index.str.contains("visual")].sum()
    block = sizes[sizes.index.str.contains("layers.0.")].sum()
    norms, table = 2 * 128, 1000 * 128
    expected = tower + table // 2 + (block - norms) // 2 + norms
    assert result.ranks.parameter_elements[0] == expected


@pytest.mark.parametrize(
    "family", ["qwen3_next", "nemotron_h", "qwen3_vl_moe", "qwen3_5", "gemma3", "olmo3"]
)
@pytest.mark.parametrize(
    ("sharding", "parallel", "lora"),
    [
        ("megatron", {"tensor": 2, "pipeline": 2}, None),
        ("fsdp", {"context": 2}, {"rank": 2}),
        ({"framework": "deepspeed", "stage": 3}, {}, {"rank": 2}),
        ("torch-zero", {}, None),
    ],
)
def test_each_kind_trains_as_one_rank_would(family, sharding, parallel, lora):
    job = on_a_mesh(small(family), **parallel) | {"sharding": sharding}
    job["model"] = {"source": job["model"], "lora": lora}
    job["training"]["recompute"] = "full"
    assert zsim.verify(job)["passed"]


def test_unknown_images_are_a_gap_that_need_not_decide():
    result = zsim.simulate(scenario("qwen3-vl-2b", 8, sharding="fsdp"))
    assert [(gap["key"], gap["memory"]) for gap in result.gaps] == [("training.inputs", "either")]
    assert result.verdict == "fits"
    assert "vision tower" in result.to_dict(advice=False)["step_time_range_reason"]


def test_text_alone_runs_no_tower_and_doubts_its_optimizer_state():
    result = zsim.simulate(scenario(small("qwen3_vl"), training={"inputs": {"images": 0}}))
    assert not result.operators.module.str.contains("visual").any()
    (gap,) = result.gaps
    assert (gap["memory"], gap["extremes"]) == ("less", [{"model.frozen": ["model.visual.*"]}])


def test_a_language_model_without_its_tower_is_bounded_by_the_whole():
    result = zsim.simulate(scenario("gemma-3-4b", 8, sharding="fsdp"))
    assert [gap["key"] for gap in result.gaps] == ["vision_config"]
    assert result.verdict == "fits"


def test_lora_on_text_alone_is_not_doubted_for_images():
    """On a mock of CUDA this job reserved 34.2 GiB of the 80."""
    (job,) = (job for job in recording("allocator.json") if job["id"] == "gemma4b-lora")
    assert zsim.simulate(job["scenario"]).verdict == "fits"


def test_images_bring_a_language_models_tower():
    result = zsim.simulate(scenario("gemma-3-4b", training={"inputs": {"images": 1}}))
    assert (result.parameters.elements.sum(), result.gaps) == (4_300_079_472, [])


@pytest.mark.parametrize("batching", ["pad", "padding-free"])
@pytest.mark.parametrize(("median", "is_doubted"), [(10, True), (200, False)])
def test_samples_shorter_than_their_images_are_a_gap(batching, median, is_doubted):
    training = {"sequence_length": 512, "micro_batch": 2, "inputs": {"image": [3, 256, 256]}}
    data = {"lengths": {"median": median, "p90": median}, "samples": 16, "batching": batching}
    result = zsim.simulate(scenario("qwen3-vl-2b", 1, training=training, data=data))
    assert (result.verdict == "unknown") == is_doubted
    assert [gap["key"] for gap in result.gaps] == ["data.lengths"] * is_doubted


@pytest.mark.parametrize(("precision", "peak"), [("bf16-autocast", 34_089_608), (BF16, 25_232_648)])
def test_a_tied_weights_gradients_peak_as_in_the_cpus_allocator(precision, peak):
    """These are from `allocator_step` in record_steps.py.

    Under a dispatch mode autograd never adds in place, so `watched_step` has 50,465,288 bytes under
    autocast: a third copy that no real step makes.
    """
    config = {"model_type": "llama", "hidden_size": 128, "intermediate_size": 256}
    config |= {"num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 32000}
    training = {"precision": precision, "sequence_length": 16, "micro_batch": 1}
    job = scenario(config | {"tie_word_embeddings": True}, 1, training=training, sharding="ddp")
    rank = zsim.simulate(job | {"optimizer": "sgd"}).ranks.iloc[0]
    assert rank.steady_peak_bytes - rank.resting_bytes == pytest.approx(peak, rel=0.001)


@pytest.mark.parametrize("length", [1, 100, 256, 1000, 4096])
def test_images_that_fill_a_sequence_fit_it(length):
    patching = Patching(14, 2, 2)
    inputs = patching.within(Inputs(image=(3, 448, 448), images="fill"), length)
    assert 0.9 * length <= patching.pictures(inputs) * patching.tokens(inputs) <= length


@pytest.mark.parametrize(
    ("model", "inputs", "message"),
    [
        ("qwen3-vl-2b", {"image": [448, 448, 3]}, "the channels come before"),
        ("qwen3-vl-2b", {"images": 11}, "less than the 2,156 tokens of 11 images"),
        ("qwen3-0.6b", {"images": 1}, "takes no such input"),
        ("qwen3-vl-2b", {"audio": [100]}, "takes no such input"),
    ],
)
def test_inputs_that_the_model_cannot_take_are_refused(model, inputs, message):
    with pytest.raises(zsim.ScenarioError, match=message):
        zsim.simulate(scenario(model, training={"inputs": inputs}))


def test_a_classifiers_config_has_its_head():
    config = small("llama", architectures=["LlamaForSequenceClassification"], id2label={"0": "a"})
    last = load_model(config, Path()).tensors[-1]
    assert (last.name, last.shape) == ("score.weight", (1, 128))
