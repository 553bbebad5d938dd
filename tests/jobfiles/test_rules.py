"""Each tool's defaults and traps. The expected values are from the tools' own sources."""

import itertools
import json
import shlex

import pytest

import zsim
from zsim.jobfiles.launch.settings import launch_settings
from zsim.jobfiles.planned import flat_settings
from zsim.simulation.prepare import prepare

MODEL = "Qwen/Qwen2.5-0.5B-Instruct"
TRAINER = f"train.py --model_name_or_path {MODEL} --model_max_length 512"
EIGHT = f"torchrun --standalone --nproc_per_node=8 {TRAINER}"
RECIPE = f"model_name_or_path: {MODEL}\n"
FACTORY, AXOLOTL = RECIPE + "template: qwen\ndataset: d\n", f"base_model: {MODEL}\n"
GPT = (
    "torchrun --nproc-per-node 8 pretrain_gpt.py --num-layers 24 --hidden-size 1024 --fp16 "
    "--num-attention-heads 16 --seq-length 1024 --max-position-embeddings 1024 "
    "--micro-batch-size 4 --merge-file m.txt"
)
TITAN = '[model]\nname = "qwen3"\nflavor = "0.6B"\n'
AUTO = dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu"), "auto")
BESIDE = {
    "auto.json": AUTO | {"bf16": {"enabled": "auto"}, "zero_optimization": {"stage": 1}},
    "own.json": {
        "train_batch_size": 64,
        "train_micro_batch_size_per_gpu": 2,
        "gradient_clipping": 0.5,
        "fp16": {"enabled": True},
        "optimizer": {"type": "Adam"},
    },
    "one.yaml": "distributed_type: NO\nnum_processes: 1\nmixed_precision: no\n",
    "zero.yaml": "distributed_type: DEEPSPEED\nnum_processes: 4\nnum_machines: 1\n"
    "deepspeed_config: {zero_stage: 3, zero3_init_flag: false, offload_param_device: cpu}\n",
    "recipe.yaml": RECIPE + "per_device_train_batch_size: 3\nmax_length: 256\n",
    "axolotl.yml": AXOLOTL,
    "factory.yaml": FACTORY,
    "titan.toml": TITAN,
}


@pytest.fixture
def read(saved):
    for name, content in BESIDE.items():
        saved(content, name)

    def load(text, **overrides):
        suffix = (
            "toml" if text[0] == "[" else "yaml" if text.startswith((RECIPE, AXOLOTL)) else "sh"
        )
        given = {"cluster.ranks": 8} if suffix != "sh" else {}
        return zsim.load(saved(text, f"job.{suffix}"), given | overrides)

    return load


def values(scenario):
    """By the last part of each key."""

    def leaves(data):
        for key, value in data.items():
            yield from leaves(value) if isinstance(value, dict) else [(key, value)]

    return dict(leaves(scenario.data))


RULES = [
    (
        f"{GPT} --use-distributed-optimizer --optimizer-cpu-offload --no-pin-cpu-grads "
        "--use-precision-aware-optimizer --optimizer-offload-fraction 0.5",
        {"optimizer_offload_fraction": 0.5, "pin_cpu_grads": False}
        | {"optimizer_cpu_offload": True, "use_precision_aware_optimizer": True},
    ),
    (
        f"NPROC_PER_NODE=2 megatron sft --model {MODEL} --optimizer_cpu_offload true",
        {"optimizer_offload_fraction": 1, "use_precision_aware_optimizer": False},
    ),
    (
        f"{GPT} --num-layers 28 --ffn-hidden-size 3072 --kv-channels 128 --vocab-size 151936",
        {"model": "qwen3-0.6b"},
    ),
    (f"{GPT} --tokenizer-type HuggingFaceTokenizer --tokenizer-model {MODEL}", {"vocab": 151936}),
    (
        "#SBATCH --nodes=2 --ntasks-per-node=8\npip install deepspeed accelerate trl\n"
        f'C="python -u {TRAINER} --seed 1"\nsrun -l --container-workdir /opt/megatron sh -c "$C"',
        {"ranks": 16, "ranks_per_node": 8},
    ),
    (
        AXOLOTL + "adapter: lora\nlora_r: 4\nlora_target_modules: [q_proj, c_attn]",
        {"targets": ["q_proj"]},
    ),
    (RECIPE + "use_peft: true", {"dropout": 0.05}),
    (FACTORY, {"dropout": 0}),
    (AXOLOTL + "adapter: lora\nlora_dropout: 0.1", {"dropout": 0.1}),
    (
        AXOLOTL + "plugins: [axolotl.integrations.liger.LigerPlugin]\nliger_glu_activation: true",
        {"kernels": "fused", "eager_kernels": ["norm", "rotary"]},
    ),
    (
        RECIPE + "use_liger_kernel: true\nliger_kernel_config: {swiglu: false}",
        {"kernels": "fused", "eager_kernels": ["activation"]},
    ),
    (
        f"{GPT} --num-experts 8 --expert-model-parallel-size 8 --moe-token-dispatcher-type flex",
        {"moe_token_dispatcher_type": "flex"},
    ),
    (
        EIGHT,
        {
            "micro_batch": 8,
            "precision": "bf16-true",
            "recompute": "none",
            "framework": "ddp",
            "timeout": 1800,
            "find_unused_parameters": True,
        },
    ),
    (
        f"{EIGHT} --deepspeed auto.json",
        {"micro_batch": 8, "precision": "fp32", "stage": 1, "clip_norm": 1},
    ),
    (
        f"{EIGHT} --deepspeed own.json",
        {
            "micro_batch": 2,
            "accumulation": 4,
            "precision": "fp16-master",
            "name": "adam",
            "clip_norm": 0.5,
            "stage": 0,
        },
    ),
    (
        f"{EIGHT} --bf16 --fsdp 'shard_grad_op auto_wrap'",
        {"framework": "fsdp", "reshard_after_forward": False, "requires_gradient_sync": False},
    ),
    (
        f"""{EIGHT} --fsdp full_shard """
        f"""--fsdp_config '{{"version": 1, "activation_checkpointing": true}}'""",
        {"framework": "fsdp1", "no_sync": True, "recompute": "full"},
    ),
    (
        f"{EIGHT} --torch_compile_backend inductor --optim adafactor --max_grad_norm 0",
        {"compile": True, "name": "adafactor", "clip_norm": None},
    ),
    (
        f"accelerate launch --config_file one.yaml {TRAINER} --bf16",
        {"ranks": 1, "framework": "ddp", "precision": "bf16-true"},
    ),
    (
        f"accelerate launch --config_file=zero.yaml {TRAINER} --bf16",
        {"ranks": 4, "stage": 3, "start": "every-device"},
    ),
    (
        "accelerate launch --multi_gpu --num_machines 2 --num_processes 8 "
        f"--mixed_precision fp16 {TRAINER}",
        {"ranks_per_node": 4, "precision": "fp16-autocast"},
    ),
    (f"deepspeed --include localhost:0,1,5 {TRAINER} --deepspeed auto.json", {"ranks": 3}),
    (
        f"deepspeed --num_nodes 2 --num_gpus=4 {TRAINER} --deepspeed auto.json",
        {"ranks": 8, "ranks_per_node": 4},
    ),
    (
        f"CUDA_VISIBLE_DEVICES=0,1 python -m torch.distributed.run --nproc_per_node gpu {TRAINER}",
        {"ranks": 2},
    ),
    (
        f"#SBATCH -N 2\n#SBATCH --ntasks-per-node=4 --gres=gpu:h200:4\nsrun python {TRAINER}",
        {"ranks": 8, "ranks_per_node": 4, "device": "h200"},
    ),
    (
        "python prepare.py --model_name_or_path x\ncat > z.json <<EOF\n"
        f'{{"zero_optimization": {{"stage": ${{S:-2}}}}}}\nEOF\n{EIGHT} --deepspeed z.json',
        {"stage": 2},
    ),
    (
        "trl sft --config recipe.yaml --num_processes 2 --max_length 128 "
        "--no_gradient_checkpointing",
        {"ranks": 2, "micro_batch": 3, "sequence_length": 128, "recompute": "none"},
    ),
    (
        f"trl dpo --model_name_or_path {MODEL} --accelerate_config zero2",
        {"ranks": 8, "stage": 2, "micro_batch": 16, "reference": True},
    ),
    (
        RECIPE,
        {
            "sequence_length": 1024,
            "recompute": "full",
            "precision": "bf16-autocast",
            "loss": "tiled",
        },
    ),
    (
        RECIPE + "lora_r: 4\nper_device_eval_batch_size: 1\nmax_grad_norm: 1e-1",
        {"rank": None, "micro_batch": 8, "clip_norm": 0.1},
    ),
    (
        RECIPE + "beta: 0.1\nloss_type: sigmoid\nuse_peft: true\nload_in_8bit: true",
        {
            "micro_batch": 16,
            "reference": None,
            "reference_pass": True,
            "rank": 16,
            "targets": ["q_proj", "v_proj"],
            "frozen_dtype": "int8",
        },
    ),
    (
        FACTORY + "quantization_bit: 4\nlora_target: q_proj, o_proj",
        {
            "rank": 8,
            "frozen_dtype": "nf4",
            "targets": ["q_proj", "o_proj"],
            "recompute": "full",
            "sequence_length": 2048,
        },
    ),
    (
        FACTORY + "stage: dpo\npref_loss: simpo\nfinetuning_type: full\nenable_liger_kernel: true\n"
        "pure_bf16: true",
        {
            "micro_batch": 16,
            "reference": None,
            "kernels": "fused",
            "loss": "log-probs",
            "precision": "bf16-true",
        },
    ),
    (
        FACTORY + "stage: dpo\nref_model: x\ndisable_gradient_checkpointing: true",
        {"reference": True, "recompute": "none"},
    ),
    (
        "NPROC_PER_NODE=4 llamafactory-cli train factory.yaml cutoff_len=64",
        {"ranks": 4, "sequence_length": 64, "rank": 8},
    ),
    (
        AXOLOTL + "lora_r: 8\nadapter:\nliger_cross_entropy: true\nflash_attention: true",
        {
            "rank": None,
            "sequence_length": 512,
            "micro_batch": 1,
            "loss": "full",
            "precision": "bf16-true",
        },
    ),
    (
        AXOLOTL + "rl: dpo\ngradient_checkpointing: offload\nchunked_cross_entropy: true\n"
        "fsdp_config: {offload_params: true}\nsequence_parallel_degree: 2",
        {
            "reference": True,
            "micro_batch": 2,
            "recompute": "full",
            "loss": "full",
            "framework": "fsdp",
            "context": 2,
            "offload_policy": "cpu",
        },
    ),
    (
        "accelerate launch --num_processes 2 -m axolotl.cli.train axolotl.yml --sequence-len 64",
        {"ranks": 2, "sequence_length": 64},
    ),
    (
        GPT,
        {
            "ffn": 4096,
            "vocab": 50257,
            "positions": 1024,
            "tied_embeddings": True,
            "biases": True,
            "accumulation": 1,
            "stage": 0,
            "grad_reduce_in_fp32": False,
        },
    ),
    (
        f"{GPT} --swiglu --pipeline-model-parallel-size 2 "
        "--num-virtual-stages-per-pipeline-rank 3 --global-batch-size 64 "
        "--recompute-granularity full --recompute-method block --recompute-num-layers 1",
        {"ffn": 2688, "virtual_stages": 3, "accumulation": 4, "recompute": 0.25},
    ),
    (
        f"{GPT} --pipeline-model-parallel-size 2 --global-batch-size 64 "
        "--pipeline-model-parallel-layout 'Et*3|(t*7|)*2t*7,L'",
        {"layers": [3, 7, 7, 7], "virtual_stages": 2},
    ),
    (
        f"NPROC_PER_NODE=2 megatron sft --model {MODEL} --max_length 64 --tuner_type lora "
        "--sequence_parallel false",
        {
            "accumulation": 8,
            "recompute": "attention",
            "stage": 1,
            "rank": 8,
            "grad_reduce_in_fp32": True,
        },
    ),
    (
        f"NPROC_PER_NODE=2 swift sft --model {MODEL} --max_length 64 --deepspeed zero3",
        {"accumulation": 8, "recompute": "full", "stage": 3, "rank": 8, "precision": "bf16-master"},
    ),
    (
        TITAN,
        {
            "micro_batch": 8,
            "sequence_length": 2048,
            "recompute": 0.5,
            "reduce_dtype": "fp32",
            "wrap": "blocks-and-ends",
        },
    ),
    (
        TITAN + 'converters = ["float8"]\n[training]\ncompile = true\n[optimizer]\nname = "Adam"\n'
        "[parallelism]\ndata_parallel_replicate_degree = 2",
        {"compile": True, "matmul_dtype": "fp8", "name": "adam", "shard_group": 4},
    ),
    (
        TITAN + "[parallelism]\npipeline_parallel_degree = 2\n"
        'pipeline_parallel_schedule = "DualPipeV"\npipeline_parallel_microbatch_size = 2',
        {
            "schedule": "dualpipe-v",
            "virtual_stages": 2,
            "micro_batch": 2,
            "accumulation": 4,
            "layers": [7, 8, 7, 6],
        },
    ),
    (
        "NGPU=4 CONFIG_FILE=titan.toml ./run_train.sh --training.seq-len 64",
        {"ranks": 4, "sequence_length": 64},
    ),
]


@pytest.mark.parametrize(("text", "expected"), RULES, ids=range(len(RULES)))
def test_a_rule(text, expected, read):
    scenario = read(text)
    assert {key: values(scenario).get(key) for key in expected} == expected
    launch = launch_settings(scenario.replace({"training.recompute": "none"}))
    assert launch.exact, launch.notes


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"torchrun --nnodes $1 --nproc_per_node 8 {TRAINER}", r"depends on \$1\)\? Give --ranks"),
        (EIGHT.replace(MODEL, "/gone/model"), "not on this machine.*Give --model"),
        (f"{EIGHT} \\\n --max_grad_norm $CLIP", r"job.sh:2: --max_grad_norm: depends on \$CLIP"),
        (f"{EIGHT} --deepspeed gone.json", "no file gone.json.*--deepspeed"),
        (f"{GPT} --global-batch-size 48", "48 is no multiple of the batch of 4 x 8"),
        (RECIPE + "per_device_train_batch_size: many", "job.yaml:2: per_device_train_batch_size"),
        (f"{EIGHT} --deepspeed own.json --max_grad_norm 2", "Trainer will not start"),
        ("echo hello", "starts no training program"),
        ("[project]\nname = 'x'", "not a job of"),
    ],
)
def test_what_is_open_or_wrong_is_named(text, message, read):
    with pytest.raises(zsim.ScenarioError, match=message):
        read(text)


def test_a_run_says_what_it_left_out(read):
    lost = read(f"{EIGHT} \\\n # --bf16 \\\n --fp16").origin.warnings
    assert "--fp16 and what follows are lost" in " ".join(lost)
    gaps = read(f"{GPT} --cuda-graph-impl local").settings.gaps
    assert ("cuda-graph-impl", "more") in [(gap.key, gap.memory) for gap in gaps]
    with pytest.raises(zsim.ScenarioError, match="needs Adam and use_distributed_optimizer"):
        read(f"{GPT} --use-precision-aware-optimizer")


def test_a_run_lists_the_readers_assumptions_until_they_are_set(cli, saved):
    job = saved(RECIPE + "use_unsloth: true\ntemplate: t\nstage: pt\ncutoff_len: 64", "job.yaml")
    run = cli(
        "run", job, "--ranks", 2, "--model", "gpt2", "--set", "optimizer.clip_norm=2", "--json"
    )
    assumed = zsim.load(job, {"cluster.ranks": 2, "optimizer.clip_norm": 2}).origin.assumed
    assert ("training.micro_batch" in assumed, "optimizer.clip_norm" in assumed) == (True, False)
    assert "use_unsloth" in [gap["key"] for gap in json.loads(run.out)["gaps"]]


def test_other_ranks_keep_the_global_batch_but_not_the_size_of_one_node(read):
    found = values(
        read(f"{GPT} --global-batch-size 128".replace("node 8", "node 4"), **{"cluster.ranks": 16})
    )
    assert (found["accumulation"], found.get("ranks_per_node")) == (2, None)


@pytest.mark.parametrize(
    "script",
    [
        f'C="{EIGHT} --per_device_train_batch_size 4 --seed 1"\neval $C',
        f'B=2\nA=("--per_device_train_batch_size" "$((B * 2))")\n{EIGHT} "${{A[@]}}" > é.log',
        f"# é --per_device_train_batch_size 9\n{EIGHT} --per_device_train_batch_size=4 &",
        f"srun bash -c '{EIGHT} --per-device-train-batch-size 4 --seed 1'",
    ],
)
def test_flags_are_changed_however_they_are_written(script, read):
    plan = read(script).replace({"training.micro_batch": 1, "training.recompute": "full"})
    written = launch_settings(plan).files["job.sh"]
    assert flat_settings(prepare(read(written))) == flat_settings(prepare(plan))
    assert ("size 9" in written) == ("size 9" in script)


@pytest.mark.parametrize(
    ("tool", "plan"),
    [
        (
            "Trainer",
            {
                "sharding": {"framework": "fsdp", "options": {"wrap": "blocks-and-ends"}},
                "training": {"recompute": "full", "loss": "fused", "kernels": "fused"},
            },
        ),
        ("Trainer", {"sharding": {"framework": "deepspeed", "stage": 2}}),
        ("Megatron-LM", {"sharding": "megatron", "parallel": {"tensor": 2, "pipeline": 2}}),
        (
            "torchtitan",
            {
                "sharding": {
                    "framework": "fsdp",
                    "options": {"wrap": "blocks-and-ends", "reduce_dtype": "fp32"},
                },
                "training": {"kernels": "fused", "eager_kernels": ["rotary", "activation"]},
                "optimizer": {"clip_norm": 1},
                "parallel": {"pipeline": 2, "virtual_stages": 3},
            },
        ),
    ],
)
def test_a_plan_without_a_job_file_gets_one_with_the_same_step(tool, plan, saved):
    training = {"accumulation": 2, "sequence_length": 256, "steps": 3} | plan.get("training", {})
    scenario = zsim.load(
        {"model": "llama-3.1-8b", "cluster": {"ranks": 8}} | plan | {"training": training}
    )
    launch = launch_settings(scenario)
    job, *_ = [saved(text, name) for name, text in launch.files.items()]
    assert (launch.tool, launch.differences) == (tool, {})
    given = {"model": "llama-3.1-8b"} if tool == "Megatron-LM" else {}  # It has no model's flags.
    assert zsim.simulate(zsim.load(job, given)).step_time == pytest.approx(
        zsim.simulate(scenario).step_time, rel=1e-9
    )


def test_recomputation_that_a_tool_lacks_is_rounded_up_and_named(read):
    launch = launch_settings(read(AXOLOTL).replace({"training.recompute": "selective"}))
    assert launch.differences == {"training.recompute": ("selective", "full")}
    assert "+gradient_checkpointing: true" in launch.text


def test_a_ds_config_keeps_its_other_keys_and_its_auto(read):
    changes = {"sharding.stage": 2, "sharding.options.zero_optimization.stage": 2}
    plan = read(f"{EIGHT} --deepspeed auto.json").replace(changes | {"training.micro_batch": 1})
    written = json.loads(launch_settings(plan).files["auto.json"])
    assert written == BESIDE["auto.json"] | {"zero_optimization": {"stage": 2}}


def test_a_name_stays_one_word_in_a_new_script(saved):
    config = {
        "model_type": "gpt2",
        "n_layer": 1,
        "n_embd": 64,
        "n_head": 1,
        "n_positions": 64,
        "vocab_size": 64,
    }
    folder = saved(config, "it's; $(x) `y`/config.json").parent
    scenario = zsim.load({"model": str(folder), "cluster": {"ranks": 2}, "sharding": "fsdp"})
    assert str(folder) in shlex.split(launch_settings(scenario).files["train.sh"])


@pytest.mark.parametrize(
    ("script", "wanted"),
    [
        (
            "#SBATCH -N 2\n#SBATCH --gres=gpu:h100:8 --ntasks-per-node=1\n"
            f"srun torchrun --nnodes $SLURM_NNODES --nproc_per_node 8 {TRAINER}",
            "#SBATCH -N 1\n#SBATCH --gres=gpu:h100:4 --ntasks-per-node=1\n",
        ),
        (
            f"#SBATCH --nodes=2\n#SBATCH --ntasks=16\nsrun python {TRAINER}",
            "#SBATCH --nodes=1\n#SBATCH --ntasks=4\n",
        ),
    ],
)
def test_another_cluster_changes_what_slurm_is_asked_for(script, wanted, read):
    plan = read(script).replace({"cluster.ranks": 4, "cluster.ranks_per_node": 4})
    launch = launch_settings(plan)
    assert launch.files["job.sh"].startswith(wanted)
    assert launch.exact


def test_a_plan_is_never_saved_over_the_job_file(cli, saved, tmp_path):
    text = "model_name_or_path: gpt2\nmax_length: 64\nper_device_train_batch_size: 1\n"
    job = saved(text, "job.yaml")
    pins = ("--pin", "sharding.framework", "--pin", "training.recompute", "--jobs", 1)
    run = cli("plan", job, "--ranks", 2, *pins, "--out", tmp_path, "--force")
    assert (run.status, job.read_text()) == (2, text)
    assert "job.yaml" in run.err


def flags_of(script):
    words = shlex.split(script.replace("\\\n", " "))
    return dict(itertools.pairwise(words))


@pytest.mark.parametrize("stated", ["", """--gradient_checkpointing_kwargs '{"debug": false}'"""])
def test_a_mapping_that_trainer_takes_only_as_text_is_written_as_text(stated, read):
    launch = launch_settings(read(f"{EIGHT} {stated}").replace({"training.recompute": 0.25}))
    written = json.loads(flags_of(launch.files["job.sh"])["--gradient_checkpointing_kwargs"])
    assert written == {"every_n_layers": 4} | ({"debug": False} if stated else {})
    assert (list(launch.files), launch.differences) == (["job.sh"], {})


def test_a_command_in_a_string_gets_no_json(read):
    plan = read(f"bash -c '{EIGHT} --seed 1'").replace({"training.recompute": 0.25})
    assert launch_settings(plan).differences == {"training.recompute": (0.25, "full")}


def test_a_script_gets_all_of_liger_or_none(read):
    launch = launch_settings(read(EIGHT).replace({"training.loss": "fused"}))
    assert "liger_kernel_config" not in launch.text
    assert launch.differences == {"training.kernels": ("hub", "fused")}


@pytest.mark.parametrize(
    "script",
    [
        f"NPROC_PER_NODE=8 swift sft --model {MODEL} --max_length 64 --deepspeed zero2",
        f"""cat > ds.json <<E\n{{"zero_optimization": {{"stage": 2}}}}\nE\n"""
        f"{EIGHT} --deepspeed ds.json",
    ],
)
def test_a_changed_ds_config_is_not_hidden_by_the_one_it_came_from(script, read):
    changes = {"sharding.stage": 3, "sharding.options.zero_optimization.stage": 3}
    files = launch_settings(read(script).replace(changes)).files
    name = flags_of(files["job.sh"])["--deepspeed"]
    assert name not in script
    assert json.loads(files[name])["zero_optimization"]["stage"] == 3


def test_a_ds_config_keeps_its_indent_and_its_letters(read, saved):
    config = {"wandb": {"project": "données"}, "zero_optimization": {"stage": 1}}
    saved(text := json.dumps(config, indent="\t", ensure_ascii=False) + "\n", "tabs.json")
    changes = {"sharding.stage": 2, "sharding.options.zero_optimization.stage": 2}
    plan = read(f"{EIGHT} --deepspeed tabs.json").replace(changes)
    assert launch_settings(plan).files["tabs.json"] == text.replace("1", "2")


def test_megatrons_offload_is_written_with_the_flag_that_it_needs(read):
    job = read(f"{GPT} --use-distributed-optimizer")
    launch = launch_settings(job.replace({"sharding.options.optimizer_cpu_offload": True}))
    assert "--optimizer-cpu-offload" in launch.files["job.sh"]
    assert "--use-precision-aware-optimizer" in launch.files["job.sh"]
    assert not launch.differences


def test_adapters_are_never_written_as_a_script_that_trains_every_weight():
    model = {"source": "llama-3-8b", "lora": {"rank": 8}}
    scenario = zsim.load({"model": model, "cluster": {"ranks": 8}, "sharding": "megatron"})
    assert "pretrain.sh" not in launch_settings(scenario).files


def test_a_gpu_that_slurm_names_loosely_is_one_of_its_kind(read):
    scenario = read(f"#SBATCH --gres=gpu:a100:8\n{EIGHT}")
    assert scenario.data["cluster"]["device"].startswith("a100")
    assert "Which a100" in " ".join(scenario.origin.notes)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("train.py", "if x:\n    pass\n", "Python is not read"),
        ("ds.json", '{"zero_optimization": {"stage": 2}}', "A ds_config goes with --deepspeed"),
        ("accelerate.yaml", BESIDE["one.yaml"], "--accelerate"),
        ("job.sh", f"torchrun --nproc_per_node=<your_gpus> {TRAINER}", "<your_gpus>"),
        ("job.sh", f"{EIGHT} --deepspeed lost.json", "copy it beside the job file"),
    ],
)
def test_a_file_that_cannot_be_a_job_says_what_to_do(name, text, message, saved):
    with pytest.raises(zsim.ScenarioError, match=message):
        zsim.load(saved(text, name))
