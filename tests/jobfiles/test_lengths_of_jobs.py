"""A job file with its samples' lengths gives a whole answer, under its tool's own rules."""

import pytest

import zsim

MODEL = "meta-llama/Llama-3.2-1B"
LENGTHS = [10, 70, 130, 600]
TRL = f"trl sft --model_name_or_path {MODEL} --max_length 512 --per_device_train_batch_size 1"
FACTORY = f"model_name_or_path: {MODEL}\nstage: sft\nfinetuning_type: lora\ntemplate: llama3\n"
FACTORY += "dataset: d\ncutoff_len: 512\nper_device_train_batch_size: 1\nbf16: true\n"
AXOLOTL = f"base_model: {MODEL}\nsequence_len: 512\nmicro_batch_size: 1\nlearning_rate: 1e-4\n"
AXOLOTL += "gradient_accumulation_steps: 1\ndatasets: [{path: d, type: alpaca}]\n"
SWIFT = f"swift sft --model {MODEL} --dataset d --per_device_train_batch_size 1"


@pytest.mark.parametrize(
    ("name", "text", "device", "real", "computed"),
    [
        ("trl.sh", TRL, "h100-80gb", 722, 128 + 128 + 256 + 512),
        ("trl.sh", TRL, "a100-80gb", 722, 722),
        ("factory.yaml", FACTORY, "a100-80gb", 722, 16 + 72 + 136 + 512),
        ("axolotl.yaml", AXOLOTL, "a100-80gb", 210, 64 + 128 + 192),
        ("swift.sh", f"{SWIFT} --max_length 512", "a100-80gb", 210, 210),
        ("swift.sh", SWIFT, "a100-80gb", 810, 810),
    ],
    ids=["trl on hopper", "trl", "llamafactory", "axolotl", "swift", "swift without a limit"],
)
def test_each_tool_cuts_drops_and_pads_its_own_way(tmp_path, name, text, device, real, computed):
    (tmp_path / name).write_text(text)
    (tmp_path / "lengths.txt").write_text("\n".join(map(str, LENGTHS)))
    given = {"cluster.ranks": 1, "cluster.device": device, "data.lengths": tmp_path / "lengths.txt"}
    result = zsim.simulate(zsim.load(tmp_path / name, given))
    assert (result.epoch["real_tokens"], result.epoch["computed_tokens"]) == (real, computed)
    assert result.verdict == "fits"
    assert not [gap for gap in result.gaps if "length" in gap["reason"]]
