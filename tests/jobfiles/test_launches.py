"""Which job a script starts, what is doubted about it, and how a plan is written into it."""

import random
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

import zsim
from zsim import ScenarioError
from zsim.jobfiles.launch.settings import launch_settings
from zsim.model.preset_names import preset_named

PROGRAM = "-m trl.scripts.sft --dtype bfloat16 --packing --max_length 512"
SMALL = f"{PROGRAM} --model_name_or_path Qwen/Qwen2.5-0.5B"
BATCH = "--per_device_train_batch_size"
START = f"torchrun --nproc_per_node 2 {SMALL}"
RECIPE = "model_name_or_path: Qwen/Qwen2.5-0.5B\ndtype: bfloat16\npacking: true\n"
AXOLOTL = "base_model: Qwen/Qwen2.5-0.5B\nsample_packing: true\nsequence_len: 512\n"
ONE = {"cluster.ranks": 1}


@pytest.fixture
def load(saved):
    def read(text, name="job.sh", overrides=None, **keywords):
        return zsim.load(saved(text, name), overrides, **keywords)

    return read


def gaps(scenario):
    return {gap["key"]: gap for gap in scenario.data.get("gaps", ())}


def batch(scenario):
    return scenario.data["training"]["micro_batch"]


@pytest.mark.parametrize(
    "script",
    [
        f"apptainer exec --nv train.sif {START} {BATCH} 3",
        f"docker run --gpus all -e A=1 image bash -c '{START} {BATCH} 3'",
        f"python submit.py --queue long -- {START} {BATCH} 3",
        f"sbatch --wrap='{START} {BATCH} 3'",
        f"ssh node1 <<EOF\n{START} {BATCH} 3\nEOF",
        "nohup bash inner.sh 3 > log 2>&1 &",
        f"if [ -f last ]; then R='--resume_from_checkpoint last'; O=a; else O=b; fi\n"
        f"{START} {BATCH} 3 --output_dir $O",
        f"{START} {BATCH} 3 --output_dir $(date +%F) --run_name $USER",
        f"pip install deepspeed && until {START} {BATCH} 3; do sleep 9; done",
        f"for lr in 1e-5 2e-5; do {START} {BATCH} 3 --learning_rate $lr; done",
        f'[ -n "$F" ] && MORE=--fp16\n{START} {BATCH} 3 $MORE',
        f"source site.env\nB=3\n{START} {BATCH} $B --output_dir $OUT",
        f'{START} {BATCH} 3 "$@"\npython evaluate.py --model_name_or_path out',
    ],
    ids=range(13),
)
def test_what_does_not_touch_the_job_leaves_no_gap(load, saved, script):
    saved(f"{START} {BATCH} $1", "inner.sh")
    assert load(script).data == load(f"{START} {BATCH} 3").data


@pytest.mark.parametrize(
    ("script", "read", "key", "others"),
    [
        (f"for b in 1 8 4; do {START} {BATCH} $b; done", 8, "launches", [1, 4]),
        (
            f"B=2\nnvidia-smi -L | grep -q H100 && B=6\n{START} {BATCH} $((B * 2))",
            12,
            "line 2",
            [4],
        ),
        (
            f'if [ "$BIG" = 1 ]; then {START} {BATCH} 9; else {START} {BATCH} 2; fi',
            2,
            "line 1",
            [9],
        ),
        (f"C='{START} {BATCH} 2'; [ -d x ] || C+=' {BATCH} 5'; eval $C", 2, "line 1", [5]),
        (f"source site.env\n{START} {BATCH} ${{B:-2}}", 2, "line 1", []),
        (f"{START} {BATCH} 2 $MORE_FLAGS", 2, "$MORE_FLAGS", []),
        (f"torchrun $DISTRIBUTED {SMALL} {BATCH} 2", 2, "$DISTRIBUTED", []),
        (f"{START} {BATCH} 2\nif then", 2, "line 2", []),
    ],
    ids=range(8),
)
def test_other_possible_jobs_are_the_extremes_of_a_gap(load, script, read, key, others):
    scenario = load(script)
    assert batch(scenario) == read
    assert gaps(scenario)[key].get("extremes", []) == [{"training.micro_batch": b} for b in others]


def test_the_environment_settles_a_condition_and_more_flags(load):
    script = f'B=2; [ "$BIG" = 1 ] && B=9; {START} {BATCH} $B $MORE'
    assert load(script, env={"BIG": "1", "MORE": ""}).data == load(f"{START} {BATCH} 9").data


@pytest.mark.parametrize(
    ("last", "verdict"), [("Qwen2.5-1.5B", "fits"), ("Qwen2.5-72B", "out-of-memory")]
)
def test_a_script_fits_if_all_its_jobs_do(load, last, verdict):
    script = f"{START} {BATCH} 1 --use_peft\n{START} {BATCH} 1 --model_name_or_path Qwen/{last}"
    assert zsim.simulate(load(script)).verdict == verdict


@pytest.mark.parametrize(
    ("start", "allocator"),
    [
        ("export PYTORCH_CUDA_ALLOC_CONF=max_split_size_mb:512,expandable_segments:True\n", True),
        ("PYTORCH_ALLOC_CONF='expandable_segments:True' ", True),
        ("env PYTORCH_ALLOC_CONF=expandable_segments:True ", True),
        ("PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True\n", False),  # It is not exported.
        ("export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:False\n", False),
    ],
)
def test_the_allocator_comes_from_the_environment(load, start, allocator):
    assert ("expandable" in str(load(start + START).data["cluster"]["device"])) == allocator


def test_flags_behind_a_comment_are_lost_as_in_bash(load):
    scenario = load(f"{START} {BATCH} 2 \\\n  # --seed 1 \\\n  {BATCH} 4")
    assert batch(scenario) == 2
    assert any("line 3" in warning for warning in scenario.origin.warnings)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.sh", f"{START} \\ \n {BATCH} 4", "blank behind a backslash"),
        ("a.sh", f"{START} \N{EN DASH}bf16", "typographic dash"),
        ("a.sh", f"{START} --output_dir out\N{NO-BREAK SPACE}--bf16", "no-break space joins"),
        ("a.sh", "swift\N{NO-BREAK SPACE}sft", "has no-break spaces"),
        ("a.sh", f"N=3\n[ $N = 4 ] || exit 1\n{START}", "exits on line 2"),
        ("a.sh", f"source env.sh\n{START} {BATCH} $B", r"env\.sh was not found"),
        ("a.sh", "deepspeed --module openrlhf.cli.train_sft --pretrain x", "OpenRLHF"),
        ("a.sh", "python3 -m verl.trainer.sft_trainer data.train_batch_size=8", "verl"),
        ("a.sh", f"accelerate launch open_instruct/finetune.py {BATCH} 1", "open-instruct"),
        ("a.sh", "composer train.py mpt.yaml", "LLM Foundry"),
        ("a.yaml", "policy: {model_name: x}\ncluster: {num_nodes: 1}", "NeMo RL"),
        ("a.yaml", "model: x\nmodel_class: llm", "v1"),
        ("a.yaml", "model: {class_path: x}\ntrainer: {devices: 2}", "Lightning"),
        ("a.yaml", "tokens: {micro_batch_size: 2}", "nanotron"),
        ("a.yaml", "lr: 1\nepochs: 2\nnet: x", "not a job of a tool that zsim reads"),
        ("a.yaml", RECIPE + "stage: sft\ntemplate: a\ntemplate: b", "stated twice"),
    ],
    ids=range(16),
)
def test_a_refusal_names_its_cause(load, name, text, cause):
    with pytest.raises(ScenarioError, match=cause):
        load(text, name)


@pytest.mark.parametrize(
    ("name", "preset"),
    [
        ("Qwen/Qwen3-4B-Instruct-2507", "qwen3-4b"),
        ("unsloth/Meta-Llama-3.1-8B-Instruct-bnb-4bit", "llama-3.1-8b"),
        ("/data/Qwen2.5-Coder-7B-Instruct-GPTQ-Int4/", "qwen2.5-7b"),
        ("models/Qwen2___5-7B", "qwen2.5-7b"),
        ("/hub/models--Qwen--Qwen3-8B/snapshots/0a1b", "qwen3-8b"),
        ("acme/Qwen2.5-7B", None),
        ("/data/Qwen2.5-7B-pruned", None),
        ("deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B", None),
    ],
)
def test_a_name_finds_a_preset_only_if_the_sizes_are_the_same(name, preset):
    assert preset_named(name) == preset


@pytest.mark.parametrize(
    ("suffix", "adapts", "dtype", "is_doubted"),
    [("bnb-4bit", True, "nf4", False), ("AWQ", True, "nf4", True), ("FP8", False, None, True)],
)
def test_a_quantized_checkpoint_is_not_taken_as_16_bit(load, suffix, adapts, dtype, is_doubted):
    recipe = RECIPE.replace("0.5B", f"0.5B-{suffix}") + f"use_peft: {adapts}"
    scenario = load(recipe, "job.yaml", ONE)
    assert not adapts or scenario.data["model"]["frozen_dtype"] == dtype
    assert ("model_name_or_path" in gaps(scenario)) == is_doubted


def test_only_the_launch_that_was_read_is_changed(load):
    first = f"COMMON='{BATCH} 2'\n{START} $COMMON --gradient_accumulation_steps 3\n"
    scenario = load(f"{first}{START} $COMMON --gradient_accumulation_steps 5 --max_length 1024")
    launch = launch_settings(
        scenario.replace({"training.micro_batch": 1, "training.accumulation": 10})
    )
    assert launch.exact
    assert launch.files["job.sh"].startswith(first)


@pytest.mark.parametrize("end", ["---\n", "micro_batch_size: 4\n"])
def test_a_config_is_edited_as_it_is_read(load, end):
    scenario = load(f"{AXOLOTL}micro_batch_size: 4\n{end}".replace("4\nm", "9\nm"), "a.yml", ONE)
    assert batch(scenario) == 4
    launch = launch_settings(scenario.replace({"training.micro_batch": 2}))
    assert launch.files["a.yml"].startswith(f"{AXOLOTL}micro_batch_size: 2\n")
    assert launch.exact


def test_slurm_counts_are_read_and_written(load):
    head = "#!/bin/bash\n#SBATCH -N{} --gres=gpu:h200:4\n#SBATCH --gpus={}\n"
    start = f"srun torchrun --nnodes $SLURM_NNODES --nproc_per_node 4 {SMALL}"
    scenario = load(head.format(2, 8) + start)
    assert scenario.data["cluster"] == {"device": "h200", "ranks": 8, "ranks_per_node": 4}
    written = launch_settings(scenario.replace({"cluster.ranks": 16})).files["job.sh"]
    assert written.startswith(head.format(4, 16))


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_a_name_within_quotes_stays_text(load, saved, tmp_path):
    saved({"zero_optimization": {"stage": 2}, "bf16": {"enabled": True}}, "a$(touch mark).json")
    script = f'C="{START} --deepspeed \'./a\\$(touch mark).json\'"\neval "$C"'
    stage = {"sharding.stage": 1, "sharding.options.zero_optimization.stage": 1}
    launch = launch_settings(load(script).replace(stage))
    assert launch.exact
    stub = "torchrun() { :; }\n"
    subprocess.run(["bash", "-c", stub + launch.files["job.sh"]], cwd=tmp_path, check=True)
    assert not (tmp_path / "mark").exists()


PIECES = [
    *"\"'`$(){}[]<>|&;#\\\n =*-:,",
    *("$((", "))", "${", "<<E\n", "[[ ", " ]]", "[@]", "99999999999999999999", "-1", "0", "\ue000"),
    *(
        "break",
        "return",
        "local ",
        "eval ",
        "exit",
        "shift",
        "unset ",
        "declare -A ",
        "é",
        "²",
        "null",
    ),
]


def mutated(text, draw):
    for _ in range(draw.randint(1, 3)):
        at = draw.randrange(len(text))
        text = text[:at] + draw.choice(PIECES) + text[at + draw.choice([0, 0, 1, 5]) :]
    return text


SCRIPTS = (Path(__file__).parents[1] / "data/shell_scripts.txt").read_text().split("---")
SAMPLES = [
    *(("job.sh", script.replace("launch ", f"{START} --run_name ")) for script in SCRIPTS),
    *[("job.yaml", RECIPE + "max_length: 64\nuse_peft: true\nlora_r: 4\n")] * 5,
    *[("job.yml", AXOLOTL + "fsdp_config: {fsdp_version: 2}\nmicro_batch_size: 2\n")] * 5,
    *[("job.toml", '[model]\nname="qwen3"\nflavor="0.6B"\n[training]\nseq_len = 64\n')] * 5,
]


@pytest.mark.parametrize("seed", range(4))
def test_a_damaged_file_is_read_or_refused(load, seed, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    draw, read = random.Random(seed), 0
    for name, text in draw.sample(SAMPLES, 30):
        with suppress(ScenarioError):
            read += bool(
                load(mutated(text, draw), name, {"model": "qwen3-0.6b", "cluster.ranks": 2})
            )
    assert 0 < read < 30
