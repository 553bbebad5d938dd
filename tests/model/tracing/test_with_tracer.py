"""Tracing, against autograd on real tensors and against recorded steps. It needs torch."""

import json
import re

import pytest
from support import layout_of, recording, scenario

import zsim
from zsim.model.breakdown import flops_of
from zsim.model.families import FAMILIES
from zsim.model.model import freeze
from zsim.model.precision import Precision
from zsim.model.presets import PRESETS
from zsim.model.profile import profiles_of
from zsim.model.readers import live
from zsim.model.readers.config import described_by
from zsim.model.workload import Inputs, SampleBatch, Workload

torch = pytest.importorskip("torch", reason="needs torch: pip install 'zsim[torch]'")
transformers = pytest.importorskip("transformers", reason="needs pip install 'zsim[torch]'")
nn = torch.nn


class Net(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.first, self.second, self.function = nn.Linear(64, 64), nn.Linear(64, 64), function

    def forward(self, source):
        return self.function(self, self.first(source)).square().mean()


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(context, source):
        context.save_for_backward(source)
        return source * source * source

    @staticmethod
    def backward(context, gradient):
        return 3 * context.saved_tensors[0] ** 2 * gradient


def written_in_place(net, stream):
    result = torch.zeros_like(stream)
    result[:, :4] = stream[:, :4].sigmoid()
    return net.second(result).relu_()


def partly_without_gradient(net, stream):
    with torch.no_grad():
        target = net.second(stream).tanh()
    return stream - target


def operators(model, **training):
    return zsim.simulate(scenario(model, training={"precision": "fp32"} | training)).operators


def really_saved(module, source):
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        module(source)
    own = {p.untyped_storage().data_ptr() for p in module.parameters()}
    return sum(storage.nbytes() for address, storage in kept.items() if address not in own)


@pytest.mark.parametrize(
    "function",
    [
        lambda net, stream: net.second(net.second(stream.softmax(-1))),
        lambda net, stream: (stream @ stream.mT).exp() @ stream * net.second.bias,
        lambda net, stream: net.second(Cube.apply(stream)),
        lambda net, stream: net.second(stream) if torch.arange(3).sum() > 2 else stream,
        written_in_place,
        partly_without_gradient,
    ],
)
def test_saved_bytes_are_autograds_at_another_micro_batch(function):
    net = Net(function)
    inventory = json.loads(json.dumps(zsim.from_torch(net, sample=torch.ones(2, 16, 64))))
    expected = really_saved(net, torch.ones(5, 16, 64))
    assert operators(inventory, micro_batch=5).saved_bytes.sum() == pytest.approx(expected, abs=8)


def test_flops_are_pytorchs_own_count():
    from torch.utils.flop_counter import FlopCounterMode

    net = nn.Sequential(
        nn.Conv2d(4, 8, 3, stride=2, groups=2),
        nn.BatchNorm2d(8),
        nn.ConvTranspose2d(8, 6, 4, stride=2),
        nn.Linear(16, 5),
    ).eval()
    before = {name: tensor.clone() for name, tensor in net.state_dict().items()}
    inventory = zsim.from_torch(net, sample=torch.ones(3, 4, 16, 16))
    assert not net[1].training
    assert all(before[name].equal(tensor) for name, tensor in net.state_dict().items())
    with FlopCounterMode(display=False) as counter:
        net(torch.ones(6, 4, 16, 16))
    assert operators(inventory, micro_batch=6).flops.sum() == counter.get_total_flops()


def test_pytorchs_transformer_layer_has_fused_attention():
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    table = operators(zsim.from_torch(layer, sample=torch.ones(2, 16, 64)), micro_batch=8)
    flops = table.groupby("kind").flops.sum()
    assert flops["attention"] == 4 * 8 * 16 * 16 * 64
    assert flops["matmul"] == 2 * 8 * 16 * (4 * 64 * 64 + 2 * 64 * 128)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda net, stream: stream if stream.sum() > 0 else -stream, "values of its data"),
        (lambda net, stream: stream[stream > 0], "values of its data"),
        (lambda net, stream: torch.cdist(stream, stream, 1), "cost zsim does not know"),
        (lambda net, stream: torch.fft.rfft(stream.float()).abs(), "cost zsim does not know"),
        (lambda net, stream: stream.view(7, 11), "forward raised"),
    ],
)
def test_what_cannot_be_costed_is_refused(function, message):
    with pytest.raises(zsim.ScenarioError, match=message):
        zsim.from_torch(Net(function), sample=torch.ones(2, 16, 64))


def test_an_allocation_takes_memory_and_no_time():
    net = Net(lambda net, stream: stream * torch.empty_like(stream))
    table = operators(zsim.from_torch(net, sample=torch.ones(2, 16, 64)), micro_batch=2)
    (row,) = table[table.name == "empty_like"].itertuples()
    assert (row.forward_seconds, row.saved_bytes) == (0, 2 * 16 * 64 * 4)


@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
def test_a_recurrent_layer_is_refused_by_name(kind):
    net = nn.Sequential(nn.Linear(8, 8), getattr(nn, kind)(8, 8, batch_first=True))
    with pytest.raises(zsim.ScenarioError, match="1 is a recurrent layer"):
        zsim.from_torch(net, sample=torch.ones(2, 4, 8))


def test_a_loop_over_samples_holds_only_for_the_sizes_traced():
    net = Net(lambda net, stream: torch.stack([net.second(row) for row in stream]))
    inventory = zsim.from_torch(net, sample=torch.ones(4, 16, 64))
    assert operators(inventory, micro_batch=4).flops.sum() == 2 * 2 * 4 * 16 * 64 * 64
    with pytest.raises(zsim.ScenarioError, match="micro_batch"):
        operators(inventory, micro_batch=5)


@pytest.mark.parametrize("framework", ["ddp", "fsdp", "deepspeed", "megatron"])
def test_an_unused_module_is_named_and_sharded(framework):
    inventory = zsim.from_torch(Net(lambda net, stream: stream), sample=torch.ones(1, 64))
    job = layout_of(scenario(inventory, sharding=framework)).job
    assert "such as second.weight" in job.remarks.gaps[0].reason
    assert len(zsim.simulate(scenario(inventory, sharding=framework)).parameters) == 4


def test_blocks_are_the_layers_that_transformers_checkpoints():
    class Layer(transformers.GradientCheckpointingLayer, nn.Linear):
        pass

    stages = (nn.Sequential(Layer(8, 8), Layer(8, 8), nn.Linear(8, 8)) for _ in range(2))
    inventory = zsim.from_torch(nn.Sequential(*stages), sample=torch.ones(2, 8))
    segments = layout_of(scenario(inventory)).job.model.segments
    assert [s.name for s in segments if s.is_block] == ["0.0", "0.1", "1.0", "1.1"]


def test_a_trace_is_read_back_from_disk(saved, monkeypatch):
    config = {"model_type": "vit", "num_hidden_layers": 1}
    path = str(saved(config, "config.json"))
    first = operators(path, micro_batch=2)
    live._traced.cache_clear()
    monkeypatch.setattr(live, "_trace", None)
    assert operators(path, micro_batch=8).flops.sum() == 4 * first.flops.sum()
    with pytest.raises(TypeError):  # Another image needs another trace.
        operators(path, micro_batch=8, inputs={"image": [3, 32, 32]})


def test_peft_names_give_the_figures_of_the_same_adapters():
    peft = pytest.importorskip("peft")
    settings = {"target_modules": ["c_attn", "wpe"], "modules_to_save": ["ln_f"]}
    with torch.device("meta"):
        module = transformers.GPT2LMHeadModel(transformers.GPT2Config())
        module = peft.get_peft_model(module, peft.LoraConfig(r=4, fan_in_fan_out=True, **settings))
    lora = {"rank": 4, "targets": ["c_attn", "wpe"], "modules_to_save": ["ln_f"]}
    assert operators(zsim.from_torch(module)).equals(operators({"source": "gpt2", "lora": lora}))


SMALL = {
    **{"num_hidden_layers": 2, "hidden_size": 256, "intermediate_size": 512, "vocab_size": 2048},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512},
    **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 128}
LATENT = EXPERTS | {
    **{"n_routed_experts": 8, "n_shared_experts": 1, "first_k_dense_replace": 1, "n_group": 1},
    **{"topk_group": 1, "num_key_value_heads": 4, "q_lora_rank": 96, "kv_lora_rank": 64},
    **{"qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32},
}
PARTICULAR = {
    "gpt2": {"n_layer": 2, "n_embd": 256, "n_head": 4, "n_positions": 512},
    "mixtral": {"num_local_experts": 8, "num_experts_per_tok": 2},
    "gpt_oss": {"num_local_experts": 8, "num_experts_per_tok": 2, "head_dim": 64},
    "qwen2_moe": EXPERTS | {"num_experts": 8, "shared_expert_intermediate_size": 256},
    "qwen3_moe": EXPERTS | {"num_experts": 8},
    "deepseek_v2": LATENT,
    "deepseek_v3": LATENT,
    "glm4_moe": EXPERTS | {"n_routed_experts": 8},
    "glm4_moe_lite": LATENT,
}
NESTED_OR_HYBRID = [n for n in FAMILIES if re.search("_vl|qwen3_(5|next)|gemma3$|nemotron", n)]


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "kimi_k2"])
def test_a_built_in_family_agrees_with_its_trace(family):
    heads = transformers.models.auto.modeling_auto
    names = heads.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | {"bert": "BertForMaskedLM"}
    config = SMALL | PARTICULAR.get(family, {}) | {"model_type": family}
    config["architectures"] = [names.get(family)]
    if family in NESTED_OR_HYBRID:
        config = recording("activations.json.gz")["families"][family]["config"]
    inputs = Inputs(image=(3, 64, 64), images=2) if "vision_config" in config else Inputs()
    unfused = family in ("gpt_oss", "gemma2")
    traced = live.traced(family, config, SampleBatch(256, 2, inputs, unfused))
    described = described_by(config)
    assert traced.graphs, traced.gaps
    assert [(t.name, t.shape) for t in traced.tensors] == [
        (t.name, t.shape) for t in described.tensors
    ]

    def figures(model, **settings):
        attention = "unfused" if unfused else "flash"
        workload = Workload(
            256,
            2,
            Precision.model_validate("bf16-true"),
            attention=attention,
            inputs=inputs,
            **settings,
        )
        lines = [line for profile in profiles_of(model, workload) for line in profile.lines]
        return (
            sum(flops_of(line.forward) for line in lines),
            sum(flops_of((*line.backward, *line.recompute)) for line in lines),
            sum(line.saved for line in lines),
        )

    for settings in ({}, {"recompute": "full"}):
        assert figures(described, **settings) == pytest.approx(figures(traced, **settings), 0.02)
    if described.patching:
        pair = (freeze(model, ["model.vis*"], "") for model in (described, traced))
        ours, theirs = (figures(model, recompute="full") for model in pair)
        assert ours == pytest.approx(theirs, 0.02)


@pytest.mark.parametrize(
    "case",
    recording("traced_steps.json.gz"),
    ids=lambda case: f"{case['model']} {case['precision']}",
)
def test_recorded_steps(case, saved):
    keys = ("sequence_length", "micro_batch", "precision", "recompute")
    inputs = {key: case[key] for key in ("image", "audio", "decoder_length") if key in case}
    training = {key: case[key] for key in keys} | {"inputs": inputs}
    path = str(saved(case["config"], "config.json"))
    result = zsim.simulate(scenario(path, 1, training=training, optimizer="sgd", sharding="ddp"))
    table, rank = result.operators, result.ranks.iloc[0]
    assert table.flops[table.kind == "matmul"].sum() == case["matmul_flops"]
    assert table.saved_bytes.sum() == pytest.approx(case["saved_bytes"], rel=0.01)
    peak = rank.steady_peak_bytes - rank.resting_bytes
    assert peak == pytest.approx(case["peak_with_gradients_bytes"], rel=0.02)


TOWER = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2, "patch_size": 4}
TOWER |= {"intermediate_size": 64, "image_size": 16}


@pytest.mark.parametrize(
    ("family", "more", "patches"),
    [
        ("llava", {"image_seq_length": 16}, 17),
        ("llava_next", {"image_seq_length": 16, "image_grid_pinpoints": [[16, 32]]}, 3 * 17),
        ("idefics3", {}, 16),
    ],
)
def test_a_tower_outside_the_families_runs_on_each_image(family, more, patches):
    """CLIP's tower adds a token to an image's 16 patches, and LLaVA-NeXT adds two tiles."""
    names = transformers.models.auto.modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    config = {"model_type": family, "architectures": [names[family]], "image_token_id": 9, **more}
    config |= {"text_config": SMALL | {"model_type": "llama"}, "vision_config": TOWER}
    training = {"sequence_length": 128, "inputs": {"images": 3}}
    table = zsim.simulate(scenario(config, 1, training=training)).operators
    assert table.flops[table.module.str.endswith("mlp.fc1")].sum() == 3 * patches * 2 * 32 * 64


TEXT = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 100}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0}
TEXT |= {"bos_token_id": 1, "eos_token_id": 2}
SECTIONS = {"rope_type": "default", "mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}
WITH_TOWERS = {
    "smolvlm": ({"model_type": "llama"}, {}),
    "glm4v": ({"rope_parameters": SECTIONS}, {"depth": 1, "num_heads": 2, "out_hidden_size": 64}),
    "llama4": (
        {"head_dim": 16, "intermediate_size_mlp": 128, "num_local_experts": 2},
        {"intermediate_size": 128}
        | dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 64),
    ),
    "mllama": (
        {"cross_attention_layers": [1]},
        {"num_global_layers": 1, "attention_heads": 2, "intermediate_layers_indices": [0]}
        | {"vision_output_dim": 64, "image_size": 32},
    ),
}


def with_images(family, **inputs):
    """Simulate 48 tokens of a config that names no class, as transformers' own classes save it."""
    text, tower = WITH_TOWERS[family]
    config = {"model_type": family, "text_config": TEXT | text, "vision_config": TOWER | tower}
    config |= {"image_token_id": 9, "pad_token_id": 0}
    return zsim.simulate(scenario(config, 1, training={"sequence_length": 48, "inputs": inputs}))


@pytest.mark.parametrize(
    ("family", "module", "flops"),
    [
        ("smolvlm", "mlp.fc1", 16 * 2 * 32 * 64),
        ("glm4v", "attn.qkv", 16 * 2 * 32 * 96),
        ("llama4", "layers.*mlp.fc1", 17 * 2 * 32 * 128),
        # Its 4 tiles have 65 patches each, which are padded to 72 and outnumber the tokens.
        ("mllama", "mlp.fc1", 2 * 4 * 72 * 2 * 32 * 64),
    ],
)
def test_a_config_without_a_class_has_its_tower_and_its_head(family, module, flops):
    result = with_images(family, image=[3, 16, 16], images=2)
    table = result.operators
    assert table.flops[table.module.str.contains(f"{module}$")].sum() == 2 * flops
    assert table.flops[table.module.str.endswith("lm_head")].sum() == 48 * 2 * 64 * 100
    assert (result.verdict, result.gaps) == ("fits", [])


def test_images_that_touch_can_be_traced():
    table = with_images("glm4v", image=[3, 16, 16], images="fill").operators
    assert table.flops[table.module.str.endswith("attn.qkv")].sum() == 48 * 4 * 2 * 32 * 96


def test_an_image_that_a_processor_may_cut_up_is_a_gap():
    (gap,) = with_images("smolvlm", image=[3, 640, 480], images=2).gaps
    assert "image to [3, 16, 16] and images to the number of tiles" in gap["settle"]


def test_nothing_bounds_the_images_that_are_cross_attended():
    assert with_images("mllama").verdict == "unknown"


def test_llama_4_with_its_tower_has_the_published_count():
    preset = PRESETS["llama-4-scout-vision"]
    module = live._built_on_meta(preset.config, unfused=False)
    assert module.num_parameters() == preset.parameters == 108_641_793_536
