"""Vision-language models and hybrids, as each tool's source treats them."""

import pytest

import zsim
from tests.jobfiles.fine_tuners import gaps, values
from zsim.simulation.prepare import prepare

VL, HYBRID = "Qwen/Qwen3-VL-2B-Instruct", "Qwen/Qwen3.5-0.8B"
FACTORY = "model_name_or_path: {}\ntemplate: t\ndataset: d\nbf16: true\n"
AXOLOTL = (
    "base_model: {}\nsequence_len: 2048\nmicro_batch_size: 1\ngradient_accumulation_steps: 1\n"
    "learning_rate: 1e-5\ndatasets: [{{path: d}}]\nbf16: true\n"
)
SWIFT = "#!/bin/bash\nswift sft --model {} --dataset d --max_length 2048 "
MEGATRON_SWIFT = SWIFT.replace("swift sft", "megatron sft") + "--global_batch_size 2 "
TRL = "#!/bin/bash\ntrl sft --model_name_or_path {} --dataset_name d --max_length 2048 "
LORA = "adapter: lora\nlora_r: 8\nlora_alpha: 8\nlora_target_linear: true\n"
ALL = {"tower", "projector", "language"}
MAMBA = (
    "#!/bin/bash\ntorchrun --nproc_per_node 2 pretrain_{}.py --seq-length 1024 --bf16 "
    "--position-embedding-type none --disable-bias-linear --untie-embeddings-and-output-weights "
    "--hidden-dropout 0 --attention-dropout 0 --micro-batch-size 1 --global-batch-size 8 "
)
SMALL = "--hidden-size 512 --num-attention-heads 8 --vocab-size 1024 "
NANO = (
    "--hidden-size 4480 --ffn-hidden-size 15680 --num-attention-heads 40 --kv-channels 128 "
    "--group-query-attention --num-query-groups 8 --vocab-size 131072 --squared-relu "
    "--mamba-num-heads 128 --mamba-head-dim 80 "
    "--hybrid-override-pattern 'M-M-M-MM-M-M-M*-M-M-M*-M-M-M-M*-M-M-M-M*-M-MM-M-M-M-M-M-'"
)
NEXT = (
    "--num-layers 48 --hidden-size 2048 --num-attention-heads 16 --kv-channels 256 --swiglu "
    "--group-query-attention --num-query-groups 2 --vocab-size 151936 --num-experts 512 "
    "--moe-router-topk 10 --moe-ffn-hidden-size 512 --moe-shared-expert-intermediate-size 512 "
    "--experimental-attention-variant gated_delta_net --attention-output-gate "
    "--linear-attention-freq "
)


@pytest.fixture
def read(saved):
    def load(head, text, model=VL):
        name = "job.sh" if head.startswith("#!") else "job.yaml"
        return zsim.load(saved(head.format(model) + text + "\n", name), {"cluster.ranks": 2})

    return load


@pytest.mark.parametrize(
    ("head", "text", "parts"),
    [
        (FACTORY, "", {"language"}),
        (FACTORY, "freeze_vision_tower: false", ALL),  # The further projectors count as the tower.
        (FACTORY, "lora_target: linear_fc1,q_proj", {"language"}),
        (FACTORY, "additional_target: merger", {"language", "projector"}),
        (FACTORY, "finetuning_type: full", {"language"}),
        (
            FACTORY,
            "finetuning_type: full\nfreeze_multi_modal_projector: false\n"
            "freeze_language_model: true",
            {"projector"},
        ),
        (FACTORY, "finetuning_type: freeze", {"language"}),
        (SWIFT, "", {"language"}),
        (SWIFT, "--freeze_vit false", {"language", "tower"}),
        (SWIFT, "--target_modules qkv", {"tower"}),
        (SWIFT, "--tuner_type full", {"language"}),
        (SWIFT, "--tuner_type full --freeze_llm true --freeze_aligner false", {"projector"}),
        (MEGATRON_SWIFT, "--tuner_type lora", {"language"}),
        (MEGATRON_SWIFT, "--freeze_vit false", {"language", "tower"}),
        (AXOLOTL, "", ALL),
        (AXOLOTL, "freeze_mm_modules: true", {"language"}),
        (AXOLOTL, LORA, ALL),
        (AXOLOTL, LORA + "freeze_mm_modules: true", {"language"}),
        (TRL, "", ALL),
        (TRL, "--use_peft --lora_target_modules all-linear", ALL),
        (TRL, "--use_peft", {"language"}),
    ],
)
def test_the_parts_that_each_tool_trains(read, head, text, parts):
    model = prepare(read(head, text)).model
    assert {model.part_of(tensor.name) for tensor in model.trainable} == parts


@pytest.mark.parametrize(
    ("head", "text", "side", "images"),
    [
        (FACTORY, "", 768, "fill"),
        (FACTORY, "image_max_pixels: 262144", 512, "fill"),
        (FACTORY, "stage: pt", None, 0),
        (SWIFT.replace("swift sft", "IMAGE_MAX_TOKEN_NUM=256 swift sft"), "", 512, "fill"),
        (SWIFT, "--max_pixels 65536", 256, "fill"),
        (AXOLOTL, "", None, 0),
        (AXOLOTL, "processor_type: AutoProcessor\nimage_size: 512", 512, "fill"),
        (TRL, "", 1024, "fill"),
    ],
)
def test_unknown_images_fill_the_sequence_with_a_gap(read, head, text, side, images):
    job = read(head, text)
    found = values(job, ["training.inputs.image", "training.inputs.images"])
    assert list(found.values()) == [side and [3, side, side], images]
    assert gaps(job).get("images") == ("less" if images else None)


def test_a_hub_name_brings_its_tower(read):
    job = read(FACTORY, "per_device_train_batch_size: 1", "google/gemma-3-4b-it")
    assert job.data["model"]["source"] == "gemma-3-4b-vision"
    assert zsim.simulate(job).verdict == "fits"


@pytest.mark.parametrize(
    ("head", "text", "form", "is_doubted"),
    [
        (FACTORY, "", "eager", True),
        (FACTORY, "enable_liger_kernel: true", "eager", True),
        (TRL, "--padding_free --attn_implementation flash_attention_2", "fused", False),
        (AXOLOTL, "", "fused", False),
        (MEGATRON_SWIFT, "", None, False),
    ],
)
def test_a_hybrids_kernels(read, head, text, form, is_doubted):
    job = read(head, text, HYBRID)
    assert job.data["training"].get("recurrence") == form
    assert ("recurrence" in gaps(job)) == is_doubted


def test_the_verdict_is_unknown_where_only_the_fused_kernels_fit(read):
    text = "finetuning_type: full\ndisable_gradient_checkpointing: true\npacking: true\n"
    job = read(FACTORY, text + "cutoff_len: 20480\nenable_liger_kernel: true", HYBRID).replace(
        {"training.inputs.images": 0}
    )
    job = job.replace({"training.micro_batch": 1})
    assert zsim.simulate(job).verdict == "unknown"
    forms = (job.replace({"training.recurrence": form}) for form in ("fused", "eager"))
    assert [zsim.simulate(each).verdict for each in forms] == ["fits", "out-of-memory"]


@pytest.mark.parametrize(
    ("program", "flags", "parameters"),
    [
        ("mamba", NANO + " --spec megatron.core.models.mamba mamba_stack_spec", 8_888_227_328),
        ("gpt", NEXT + "4", 79_674_391_296),
        ("gpt", NEXT + "'([1]*3+[0])*12'", 79_674_391_296),
    ],
)
def test_megatrons_flags_give_the_hybrids_own_count(read, program, flags, parameters):
    job = read(MAMBA, flags, program)
    assert sum(tensor.elements for tensor in prepare(job).model.tensors) == parameters
    assert not gaps(job).keys() - {"--seq-length", "seq_length"}


def test_megatrons_ratios_give_its_pattern(read):
    """Megatron-Core 0.16.1's `_allocate_auto` returns this pattern."""
    flags = SMALL + "--num-layers 56 --hybrid-attention-ratio 0.08 --hybrid-mlp-ratio 0.5"
    pattern = read(MAMBA, flags, "mamba").data["model"]["hybrid_override_pattern"]
    assert pattern == "M-M-M--M-M*-M-M-M-M--M*-M-M-M-M-M*--M-M-M-M-M*-M--M-M-M-"


def test_a_pattern_says_where_the_pipeline_cuts(read):
    flags = SMALL + "--pipeline-model-parallel-size 2 --hybrid-layer-pattern 'M-M|*-/M'"
    job = read(MAMBA, flags, "hybrid")
    assert job.data["parallel"]["layers"] == [3, 2]
    assert "more" in gaps(job).values()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (SMALL + "--num-layers 4 --hybrid-override-pattern M-M", "has 3 layers"),
        (SMALL + "--hybrid-override-pattern ME", "need --num-experts"),
        (NEXT + "'[1]*10**9'", "a list with 0 or 1 for all 48 layers"),
        (NEXT + "'[1]*99999*99999'", "a list with 0 or 1 for all 48 layers"),
    ],
)
def test_bad_hybrid_flags_are_refused(read, flags, message):
    with pytest.raises(zsim.ScenarioError, match=message):
        read(MAMBA, flags, "gpt")
