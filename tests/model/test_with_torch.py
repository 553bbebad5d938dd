"""What needs the torch extra."""

import json
import os

import pytest
from support import layout_of, recording, scenario

import zsim

torch = pytest.importorskip("torch", reason="needs torch: pip install 'zsim[torch]'")
transformers = pytest.importorskip("transformers", reason="needs pip install 'zsim[torch]'")
RECORDED = recording("inventories.json.gz")


@pytest.mark.parametrize("name", ["t5-small", "resnet-50", "vit-base"])
def test_other_architectures_are_built_on_the_meta_device(name, saved):
    table = zsim.simulate(scenario(str(saved(RECORDED[name]["config"], "config.json")))).parameters
    rows = RECORDED[name]["params"]
    assert [[r.name, list(r.shape), None] for r in table.itertuples()] == [
        r for r in rows if not r[2]
    ]
    assert sorted(table.aliases.sum()) == sorted(r[0] for r in rows if r[2])


def test_a_repositorys_own_code_never_runs(saved, tmp_path):
    saved(f"open({str(tmp_path / 'ran')!r}, 'w')", "custom.py")
    config = {
        "model_type": "custom",
        "auto_map": {"AutoConfig": "custom.C", "AutoModel": "custom.M"},
    }
    with pytest.raises(zsim.ScenarioError, match="never runs"):
        zsim.simulate(scenario(str(saved(config, "config.json"))))
    assert not (tmp_path / "ran").exists()


def test_from_torch_takes_ties_frozen_flags_and_groups():
    net = torch.nn.Sequential(
        torch.nn.Embedding(9, 4), torch.nn.Linear(4, 4), torch.nn.Linear(4, 9)
    )
    net[2].weight, net[1].bias.requires_grad = net[0].weight, False
    optimizer = torch.optim.AdamW(
        [{"params": [net[2].bias]}, {"params": [net[0].weight, net[1].weight]}]
    )
    model = json.loads(json.dumps(zsim.from_torch(net, optimizer)))
    table = zsim.simulate(scenario(model)).parameters.set_index("name")
    assert dict(table.trainable) == {
        "0.weight": True,
        "1.weight": True,
        "1.bias": False,
        "2.bias": True,
    }
    assert dict(table.query("trainable").group) == {"0.weight": 1, "1.weight": 1, "2.bias": 0}
    assert table.aliases["0.weight"] == ("2.weight",)
    with pytest.raises(zsim.ScenarioError, match="not the module's"):
        zsim.from_torch(torch.nn.Linear(2, 2), optimizer)


def test_a_live_hugging_face_model_keeps_its_activations():
    with torch.device("meta"):
        module = transformers.GPT2LMHeadModel(transformers.GPT2Config())
    live, preset = (zsim.simulate(scenario(m)) for m in (zsim.from_torch(module), "gpt2"))
    assert live.verdict == "fits"
    assert live.ranks.equals(preset.ranks)


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": "all-linear"},
        {"target_modules": ["c_attn", "wpe"], "modules_to_save": ["ln_f"]},
    ],
)
def test_lora_has_pefts_tensors(settings, tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, fan_in_fan_out=True, **settings)
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        module = peft.get_peft_model(
            transformers.GPT2LMHeadModel(transformers.GPT2Config()), config
        )
    model = layout_of(scenario({"source": "gpt2", "lora": str(tmp_path)})).job.model
    assert sorted((t.shape, t.trainable) for t in model.tensors) == sorted(
        (tuple(p.shape), p.requires_grad) for p in module.parameters()
    )


@pytest.mark.skipif(
    not os.environ.get("ZSIM_TEST_HUB"), reason="set ZSIM_TEST_HUB=1 to use the Hub"
)
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_the_hub_gives_transformers_own_count(name):
    with torch.device("meta"):
        module = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.from_pretrained(name)
        )
    assert (
        zsim.simulate(scenario(f"hf://{name}")).parameters.elements.sum() == module.num_parameters()
    )
