"""A classifier's or reward model's head in place of the vocabulary's."""

import pytest

import zsim
from zsim.io.errors import ScenarioError


def simulated(model, **training):
    scenario = {"model": model, "cluster": {"ranks": 1}, "sharding": "ddp", "training": training}
    return zsim.simulate(scenario)


@pytest.mark.parametrize(
    ("source", "labels", "expected"),
    [
        # The published counts: Llama's own head goes, and GPT-2's tied embedding stays.
        ("llama-3-8b", 1, 8_030_261_248 - 128_256 * 4096 + 4096),
        ("gpt2", 3, 124_439_808 + 3 * 768),
    ],
)
def test_scores_replace_the_vocabulary_s_head(source, labels, expected):
    result = simulated({"source": source, "head": {"labels": labels}}, sequence_length=8)
    assert result.trainable_parameters == expected
    assert result.to_dict(advice=False)["trainable_parameters"] == expected


def test_lora_trains_a_copy_of_the_head():
    model = {"source": "gpt2", "head": {"labels": 2}, "lora": {"rank": 4, "targets": "c_attn"}}
    assert simulated(model).trainable_parameters == 12 * 4 * (768 + 3 * 768) + 2 * 768


@pytest.mark.parametrize("loss", ["full", "fused"])
def test_a_classifier_makes_no_logits(loss):
    model = {"source": "gpt2", "head": {"labels": 1}}
    result = simulated(model, micro_batch=64, recompute="full", loss=loss)
    logits_in_bf16 = 64 * 1024 * 50_257 * 2
    assert result.to_dict(advice=False)["peak_bytes"] < 2 * logits_in_bf16


def test_a_model_without_a_head_is_refused():
    with pytest.raises(ScenarioError, match="no head over a vocabulary"):
        simulated({"source": {"parameters": 1000}, "head": {"labels": 1}})
