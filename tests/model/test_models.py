"""Models from configs, safetensors, CSV and adapters, without torch."""

import json
import math
from pathlib import Path

import pytest
from support import layout_of, recording, scenario

import zsim
from zsim.model.presets import PRESETS, preset_on_hub
from zsim.model.readers import live
from zsim.model.readers.sources import load_model
from zsim.model.tensors import elements_of

RECORDED = recording("inventories.json.gz")
GPT2_HEADER = recording("gpt2_header.json.gz")


def tensors_of(model):
    return [(t.name, list(t.shape)) for t in layout_of(scenario(model)).job.model.tensors]


def recorded(name):
    return [(row, shape) for row, shape, tied_to in RECORDED[name]["params"] if not tied_to]


def safetensors(header):
    """The header alone: a reader that touched the weights would fail."""
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text


@pytest.mark.parametrize("name", sorted(PRESETS.keys() & RECORDED.keys()))
def test_presets_and_their_published_configs(name, saved):
    assert (
        tensors_of(name)
        == tensors_of(str(saved(RECORDED[name]["config"], "config.json")))
        == recorded(name)
    )


def test_every_preset_has_its_parameter_count_under_both_names():
    for name, (hub, parameters) in recording("preset_counts.json").items():
        if PRESETS[name].parameters:  # It is traced.
            assert (preset_on_hub(hub), PRESETS[name].parameters) == (name, parameters)
            continue
        for spelling in (name, hub, f"hf://{hub.upper()}"):
            assert elements_of(load_model(spelling, Path()).tensors) == parameters, spelling


@pytest.mark.parametrize(
    ("hub", "name"),
    [
        ("meta-llama/Meta-Llama-3.1-8B-Instruct", "llama-3.1-8b"),
        ("meta-llama/Llama-2-7b-chat-hf", "llama-2-7b"),
        ("mistralai/Mixtral-8x7B-Instruct-v0.1", "mixtral-8x7b"),
        ("google/gemma-3-4b-it", "gemma-3-4b"),
        ("Qwen/Qwen2.5-72B", "qwen2.5-72b"),
        ("Qwen/Qwen2.5-VL-7B-Instruct", "qwen2.5-vl-7b"),
        ("someone/Llama-3.1-8B", None),
    ],
)
def test_a_tuned_variant_has_its_base_models_shapes(hub, name):
    assert preset_on_hub(hub) == name


def test_old_and_new_spellings(saved, monkeypatch):
    monkeypatch.setattr(live, "is_available", lambda: False)
    config = RECORDED["gemma-2-2b"]["config"]
    bare = {key: value for key, value in config.items() if key != "tie_word_embeddings"}
    for variant in (
        bare | {"dtype": "bfloat16"},
        bare | {"torch_dtype": "float32", "hidden_size": "2304"},
        {"model_type": "paligemma", "text_config": config},
    ):
        assert tensors_of(str(saved(variant, "config.json"))) == recorded("gemma-2-2b")


def test_another_family_without_torch_gives_the_install_command(saved, monkeypatch):
    monkeypatch.setattr(live, "is_available", lambda: False)
    with pytest.raises(zsim.ScenarioError, match=r"pip install 'zsim\[torch\]'"):
        tensors_of(str(saved({"model_type": "t5", "d_model": 12}, "config.json")))


@pytest.mark.parametrize(
    ("wrap", "gap"),
    [
        (lambda config: {"model_type": "llava", "text_config": config}, "only the language model"),
        (lambda config: config | {"architectures": ["GPT2Model"]}, "a language-model head"),
    ],
)
def test_a_model_that_is_counted_in_part_gets_a_gap(wrap, gap, saved, monkeypatch):
    monkeypatch.setattr(live, "is_available", lambda: False)
    config = {"model_type": "gpt2", "n_layer": 1, "n_embd": 24, "n_head": 2, "vocab_size": 50}
    config["n_positions"] = 16
    job = {"model": str(saved(wrap(config), "config.json")), "cluster": {"ranks": 1}}
    result = zsim.simulate(job)
    (found,) = result.gaps
    assert gap in found["reason"] and "pip install 'zsim[torch]'" in found["settle"]
    assert result.verdict == "unknown"


def test_without_torch_a_decoder_of_the_same_sizes_stands_in(saved, monkeypatch):
    monkeypatch.setattr(live, "is_available", lambda: False)
    config = RECORDED["llama-3-8b"]["config"] | {"model_type": "granite"}
    result = zsim.simulate(scenario(str(saved(config, "config.json"))))
    assert result.parameters.elements.sum() == 8_030_261_248
    ((memory, settle),) = [(gap["memory"], gap["settle"]) for gap in result.gaps]
    assert memory == "either" and "zsim[torch]" in settle


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("mistral-7b", "did you mean 'mistral-7b-v0.1' or 'mistral-7b-v0.3'?"),
        ("lama-3-8b", "did you mean 'llama-3-8b'?"),
        ("gpt-2", "did you mean 'gpt2'?"),
        ("mixtral-7b", "`zsim presets` lists them"),
        ("llama-3-7b", "did you mean 'llama-2-7b'?"),
        ("qwen3-9000b", "`zsim presets` lists them"),
        ("falcon-7b", "`zsim presets` lists them"),
        ("llava-7b", "`zsim presets` lists them"),
        ("llama-4-maverick", "`zsim presets` lists them"),
        ("glm-4.5", "`zsim presets` lists them"),
        ("gpt2-xl", "`zsim presets` lists them"),
        ("phi-3-medium", "`zsim presets` lists them"),
        ("phi-2", "`zsim presets` lists them"),
        ("llama4-scuot", "did you mean 'llama-4-scout'?"),
        ("deepseek-r1", "did you mean 'deepseek-v3'?"),
    ],
)
def test_a_suggestion_has_the_same_family_and_size(name, hint):
    with pytest.raises(zsim.ScenarioError) as error:
        load_model(name, Path())
    assert error.value.message.endswith(hint)


def test_gpt2s_header_misleads_and_its_config_does_not(saved):
    assert sum(math.prod(entry["shape"]) for entry in GPT2_HEADER.values()) == 137_022_720
    path = saved(safetensors(GPT2_HEADER), "model.safetensors")
    job = layout_of(scenario(str(path))).job
    assert sum(t.elements for t in job.model.tensors) == 124_439_808
    assert [s.name for s in job.model.segments] == ["input", *(f"h.{i}" for i in range(12)), "head"]
    assert "12 masks" in job.remarks.notes[0]
    saved(RECORDED["gpt2"]["config"], "config.json")
    assert tensors_of(str(path)) == tensors_of(str(path.parent)) == recorded("gpt2")


def test_sharded_safetensors_equal_the_single_file(saved):
    files = {name: f"part-{i % 2}.safetensors" for i, name in enumerate(GPT2_HEADER)}
    for file in set(files.values()):
        saved(
            safetensors({n: e for n, e in GPT2_HEADER.items() if files[n] == file}),
            f"sharded/{file}",
        )
    index = saved({"weight_map": files}, "sharded/model.safetensors.index.json")
    single = saved(safetensors(GPT2_HEADER), "model.safetensors")
    assert tensors_of(str(index)) == tensors_of(str(index.parent)) == tensors_of(str(single))


def shards(saved, pattern, numbers):
    """Write these shards, each with one vector of 7 elements."""
    header = {"dtype": "F32", "shape": [7]}
    return [saved(safetensors({f"p{n}.weight": header}), pattern.format(n)) for n in numbers]


@pytest.mark.parametrize(
    ("pattern", "numbers"),
    [
        ("model-{:05}-of-00003.safetensors", range(1, 4)),
        ("model-{:05}-of-000011.safetensors", range(1, 12)),
        ("model-{}-of-11.safetensors", range(1, 12)),
        ("model[a]-{:02}-of-11.safetensors", range(1, 12)),
        ("model-{:05}-of-00003.safetensors", range(3)),
        ("model-{:05}-of-00002.safetensors", range(3)),
    ],
)
def test_numbered_shards_are_read_together_or_not_at_all(pattern, numbers, saved):
    paths = shards(saved, pattern, numbers)
    whole = [(f"p{n}.weight", [7]) for n in numbers]
    assert sorted(tensors_of(str(paths[-1].parent))) == sorted(whole)
    assert sorted(tensors_of(str(paths[-1]))) == sorted(whole)
    paths[1].unlink()
    for source in (paths[0].parent, paths[-1]):
        with pytest.raises(zsim.ScenarioError) as refused:
            tensors_of(str(source))
        assert f"lacks 1 of its {len(paths)} shards: {paths[1].name};" in str(refused.value)


def test_an_index_tells_of_all_missing_shards_unless_a_config_decides(saved):
    (path,) = shards(saved, "part-{}.safetensors", [0])
    files = {f"p{n}.weight": f"part-{n}.safetensors" for n in range(8)}
    index = saved({"weight_map": files}, "model.safetensors.index.json")
    for source in (path, index, path.parent):
        with pytest.raises(zsim.ScenarioError, match=r"7 of its 8 shards: part-1.* and 2 more"):
            tensors_of(str(source))
    saved(RECORDED["gpt2"]["config"], "config.json")
    assert tensors_of(str(path.parent)) == recorded("gpt2")


@pytest.mark.parametrize(
    "text",
    [
        "name,shape,requires_grad,tied_to\na.w,4x3,true,\nb.w,5,false,\nc.w,4x3,,a.w\n",
        "My model\r\n\r\nName;Shape;Trainable;Tied to\r\n"
        "a.w;[4, 3];TRUE;\r\n;;;\r\nb.w;(5,);FALSE;\r\nc.w;4 x 3;;a.w",
        'shape\tname\ttied_to\trequires_grad\n"torch.Size([4, 3])"\ta.w\n'
        "5\tb.w\t\t0\n4*3\tc.w\ta.w\n",
    ],
)
def test_csv_as_spreadsheets_save_it(text, saved):
    table = zsim.simulate(scenario(str(saved(text.encode("utf-8-sig"), "model.csv")))).parameters
    rows = table[["name", "shape", "trainable", "aliases"]].to_numpy().tolist()
    assert rows == [["a.w", (4, 3), True, ("c.w",)], ["b.w", (5,), False, ()]]


def test_a_bad_csv_row_is_named_by_its_line(saved):
    with pytest.raises(zsim.ScenarioError, match=r"model\.csv:4: shape"):
        tensors_of(str(saved("name,shape\na,4\n\nb,-3\n", "model.csv")))


def test_grouped_digits_in_a_csv_are_read_or_refused(saved):
    assert tensors_of(str(saved("name;shape\na;32,000x4,096\n", "a.csv"))) == [("a", [32000, 4096])]
    with pytest.raises(zsim.ScenarioError, match="grouped digits"):
        tensors_of(str(saved("name;shape\na;4,096\n", "a.csv")))


def test_lora_trains_rank_times_both_edges_of_each_target(saved):
    adapter = saved(
        {"peft_type": "LORA", "r": 8, "target_modules": ["q_proj", "v_proj"], "bias": "none"},
        "adapter_config.json",
    )
    for lora in (
        {"rank": 8, "targets": ["q_proj", "v_proj"]},
        str(adapter),
        {"rank": 8, "targets": r".*\.[qv]_proj"},
    ):
        table = zsim.simulate(scenario({"source": "llama-3-8b", "lora": lora})).parameters
        sizes = table.groupby("trainable").elements.sum()
        assert dict(sizes) == {False: 8_030_261_248, True: 32 * 8 * (4096 + 4096 + 4096 + 1024)}


def test_lora_skips_weight_gradients_and_verifies():
    adapted = scenario(
        {"source": "gpt2", "lora": {"rank": 4}}, sharding="fsdp", training={"micro_batch": 64}
    )
    assert zsim.verify(adapted)["passed"]
    # In a model as narrow as GPT-2, the adapters' own traffic outweighs what they save.
    adapted["model"] = {"source": "llama-3-8b", "lora": {"rank": 4}}
    whole = adapted | {"model": "llama-3-8b"}
    assert zsim.simulate(adapted).step_time < zsim.simulate(whole).step_time


def test_an_adapter_setting_that_is_not_modelled_is_refused(saved):
    path = saved({"r": 8, "target_modules": ["c_attn"], "use_dora": True}, "adapter_config.json")
    with pytest.raises(zsim.ScenarioError, match="use_dora"):
        tensors_of({"source": "gpt2", "lora": str(path)})
