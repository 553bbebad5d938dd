"""accelerate's keys, each `fsdp_config`, and a job's ds_config, as their tools read them."""

import json

import pytest
from ruamel.yaml import YAML
from support import DATA

import zsim
from zsim.jobfiles.keys import flattened
from zsim.jobfiles.launch.settings import launch_settings

FLAGS = "--model_name_or_path meta-llama/Llama-3.2-1B --packing --max_length 512"
TRL = f"torchrun --nproc_per_node 8 -m trl.scripts.sft {FLAGS}"
LAUNCH = f"accelerate launch --config_file a.yaml -m trl.scripts.sft {FLAGS}"
FACTORY = (
    "model_name_or_path: meta-llama/Llama-3.2-1B\nstage: sft\ndo_train: true\n"
    "finetuning_type: full\ndataset: d\ntemplate: llama3\nbf16: true\n"
)
AXOLOTL = "base_model: meta-llama/Llama-3.2-1B\nsequence_len: 512\nmicro_batch_size: 1\n"
QLORA = "--use_peft --load_in_4bit --dtype bfloat16"
WRAPPED = {"auto_wrap_policy": "TRANSFORMER_BASED_WRAP"}


def fsdp(**keys):
    section = {f"fsdp_{name}": value for name, value in keys.items()}
    return {"distributed_type": "FSDP", "num_processes": 8, "fsdp_config": section}


@pytest.fixture
def read(saved):
    def load(text, accelerate=None, deepspeed=None):
        for name, content in (("a.yaml", accelerate), ("ds.json", deepspeed)):
            if content:
                saved(json.dumps(content), name)
        is_recipe = text.startswith((FACTORY, AXOLOTL))
        job = saved(text, "job.yaml" if is_recipe else "job.sh")
        return zsim.load(job, {"cluster.ranks": 8} if is_recipe else {})

    return load


def gaps_of(scenario):
    return {gap["key"]: gap["memory"] for gap in scenario.data.get("gaps", ())}


def sharding_of(scenario):
    sharding = scenario.data["sharding"]
    return {"framework": sharding["framework"], **sharding["options"]}


@pytest.mark.parametrize(
    ("text", "accelerate", "framework", "wrap"),
    [
        (LAUNCH, fsdp(version=2, **WRAPPED), "fsdp", "blocks-and-ends"),
        (LAUNCH, fsdp(version=2), "fsdp", "ends"),
        (LAUNCH, fsdp(**WRAPPED), "fsdp1", "blocks"),
        (LAUNCH, fsdp(auto_wrap_policy="NO_WRAP"), "fsdp1", "none"),
        (f"{LAUNCH} --use_peft", fsdp(auto_wrap_policy="NO_WRAP"), "fsdp1", "blocks"),
        (LAUNCH, fsdp(auto_wrap_policy="SIZE_BASED_WRAP"), "fsdp1", "none"),
        (LAUNCH, fsdp(auto_wrap_policy="SIZE_BASED_WRAP", min_num_params=1000), "fsdp1", "blocks"),
        (f"{TRL} --fsdp true", None, "fsdp", "blocks-and-ends"),
        (f"{TRL} --fsdp 'hybrid_shard auto_wrap'", None, "fsdp1", "blocks"),
        (FACTORY + "fsdp: true", None, "fsdp1", "none"),
        (FACTORY + "fsdp: full_shard auto_wrap\nfsdp_config: {version: 2}", None, "fsdp", "blocks"),
        (AXOLOTL + "fsdp_config: {offload_params: false}", None, "fsdp", "blocks"),
    ],
)
def test_each_tool_has_its_own_version_and_units(text, accelerate, framework, wrap, read):
    found = sharding_of(read(text, accelerate))
    assert (found["framework"], found["wrap"]) == (framework, wrap)


@pytest.mark.parametrize(
    ("text", "accelerate", "key", "memory"),
    [
        (f"{TRL} --fsdp full_shard", None, "fsdp", "more"),
        (
            LAUNCH,
            fsdp(auto_wrap_policy="SIZE_BASED_WRAP"),
            "fsdp_config.fsdp_auto_wrap_policy",
            "less",
        ),
        (LAUNCH, fsdp(ignored_modules="vision"), "fsdp_config.fsdp_ignored_modules", "more"),
        (
            LAUNCH,
            fsdp(reshard_after_forward="NO_SHARD"),
            "fsdp_config.fsdp_reshard_after_forward",
            "less",
        ),
        (LAUNCH, fsdp(new_offload_way=True), "fsdp_config.fsdp_new_offload_way", "either"),
        (
            LAUNCH,
            fsdp() | {"dynamo_config": {"mode": "reduce-overhead"}},
            "dynamo_config.mode",
            "more",
        ),
        (
            f"""{TRL} --accelerator_config '{{"split_batches": true}}'""",
            None,
            "split_batches",
            "less",
        ),
    ],
)
def test_what_is_not_modelled_is_a_gap(text, accelerate, key, memory, read):
    assert gaps_of(read(text, accelerate))[key] == memory


def test_trainer_passes_over_accelerate_s_name_for_offload(read):
    job = read(f"""{TRL} --fsdp true --fsdp_config '{{"offload_params": true}}'""")
    assert "offload_policy" not in sharding_of(job)
    assert "offloads nothing" in " ".join(job.origin.warnings)


def test_trl_s_own_files_prefetch_and_start_sharded(read):
    first, third, alone = (
        read(f"trl sft --accelerate_config {name} {FLAGS}")
        for name in ("fsdp1", "zero3", "single_gpu")
    )
    assert sharding_of(first)["backward_prefetch"] == "BACKWARD_PRE"
    assert (third.data["checkpoint"]["start"], third.data["checkpoint"]["gather_on_save"]) == (
        "meta",
        True,
    )
    assert alone.data["cluster"]["ranks"] == 1
    assert not any(map(gaps_of, (first, third)))


STAGE_2 = {"zero_optimization": {"stage": 2}}
ZERO = f"{TRL} --deepspeed ds.json"


@pytest.mark.parametrize(
    ("text", "accelerate", "deepspeed", "message"),
    [
        (LAUNCH, fsdp(activation_checkpointing=True), None, "beside gradient_checkpointing"),
        (
            LAUNCH,
            fsdp(version=2, reshard_after_forward="FULL_SHARD"),
            None,
            "reshard_after_forward",
        ),
        (f"{LAUNCH} --save_only_model", fsdp(version=2), None, "SHARDED_STATE_DICT"),
        (f"{LAUNCH} {QLORA}", fsdp(version=1), None, "cannot flatten"),
        (LAUNCH, fsdp() | {"num_proceses": 4}, None, "did you mean num_processes"),
        (f"{TRL} --fsdp full_shards", None, None, "did you mean .full_shard"),
        (f"{ZERO} --fsdp true", None, STAGE_2, "beside deepspeed"),
        (
            f"{ZERO} --gradient_accumulation_steps 2",
            None,
            STAGE_2 | {"gradient_accumulation_steps": 4},
            "this is 4",
        ),
        (f"{ZERO} --bf16", None, STAGE_2 | {"fp16": {"enabled": True}}, "it trains in bf16"),
        (ZERO, None, {"zero_optimization": {"reduce_bucket_size": "5e8"}}, "write 500000000"),
        (ZERO, None, {"zero_optimization": {"offload_optimizer": {"ratio": 0.5}}}, "needs stage 3"),
    ],
)
def test_a_job_that_would_not_start_is_refused(text, accelerate, deepspeed, message, read):
    with pytest.raises(zsim.ScenarioError, match=message):
        read(text, accelerate, deepspeed)


def test_a_ds_config_s_gaps_are_in_the_scenario_s_text_and_are_listed_once(read):
    job = read(ZERO, deepspeed={"zero_optimization": {"stage": 3, "zero_quantized_weights": True}})
    assert "key: zero_quantized_weights" in job.text()
    assert [gap["key"] for gap in zsim.simulate(job).gaps] == ["zero_quantized_weights"]


def test_4_bit_weights_in_uint8_stay_whole_under_fsdp2(read):
    """Llama-3.2-1B's 16 blocks have 973,078,528 weights in matrices, of half a byte each."""

    def held(flags):
        rows = zsim.simulate(read(f"{LAUNCH} {QLORA} {flags}", fsdp(version=2, **WRAPPED))).memory
        return rows.query("rank == 0 and phase == 'update' and space == 'device'").bytes.sum()

    assert held("") - held("--bnb_4bit_quant_storage bfloat16") == 973_078_528 // 2 * 7 // 8


@pytest.mark.parametrize(
    ("text", "deepspeed", "gather"),
    [
        (ZERO, {"zero_optimization": {"stage": 3}, "optimizer": {"type": "Muon"}}, "all_gather"),
        (AXOLOTL + "optimizer: muon\nfsdp_config: {version: 2}", None, "all_to_all"),
    ],
)
def test_the_tool_assembles_muon_s_matrices(text, deepspeed, gather, read):
    calls = zsim.simulate(read(text, deepspeed=deepspeed)).collectives
    assert set(calls[calls.name == "matrices"].op) == {gather}


def plan_of(framework, **options):
    return {"sharding": {"framework": framework, "options": options}, "checkpoint.mode": None}


PLANS = [
    plan_of("fsdp"),
    plan_of("fsdp", reshard_after_forward=False, offload_policy="cpu"),
    plan_of("fsdp1", use_orig_params=True, cpu_offload=True),
]


def recorded(name):
    return json.loads((DATA / f"keys/{name}.json").read_text())["keys"].keys()


@pytest.mark.parametrize("plan", PLANS)
def test_llama_factory_is_told_to_wrap_in_the_words_that_its_release_reads(plan, read):
    launch = launch_settings(read(FACTORY + "deepspeed: ds.json", deepspeed=STAGE_2).replace(plan))
    written = YAML(typ="safe").load(launch.files["job.yaml"])
    offloads = ["offload"] if plan["sharding"]["options"] else []
    assert written["fsdp"].split() == ["full_shard", "auto_wrap", *offloads]
    assert written["fsdp_config"].keys() <= recorded("fsdp_trainer_5_6")
    assert not any(key.startswith("sharding") for key in launch.differences)


@pytest.mark.parametrize("plan", PLANS)
def test_a_new_job_has_only_trainer_s_keys_and_packs_4_bit_weights_in_floats(plan):
    model = {"source": "llama-3.2-1b", "lora": {"rank": 16}, "frozen_dtype": "nf4"}
    files = launch_settings(zsim.load({"model": model, "cluster": {"ranks": 8}}, plan)).files
    assert "--bnb_4bit_quant_storage bfloat16" in files["train.sh"]
    assert json.loads(files["fsdp_config.json"]).keys() <= recorded("fsdp_trainer")


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_written_ds_config_has_only_deepspeed_s_keys(stage):
    scenario = {"model": "llama-3.2-1b", "cluster": {"ranks": 8}}
    plan = zsim.load(scenario | {"sharding": {"framework": "deepspeed", "stage": stage}})
    written = json.loads(launch_settings(plan).files["ds_config.json"])
    assert {".".join(path) for path, _ in flattened(written, ())} <= recorded("deepspeed")


@pytest.mark.parametrize("plan", PLANS)
def test_accelerate_itself_reads_a_changed_file_as_planned(plan, read, saved):
    launch = pytest.importorskip("accelerate.commands.launch")
    job = read(LAUNCH, fsdp(sharding_strategy="SHARD_GRAD_OP", sync_module_states=True))
    path = saved(launch_settings(job.replace(plan)).files["a.yaml"], "out/a.yaml")
    arguments = ["--config_file", str(path), "train.py"]
    parsed, *_ = launch._validate_launch_command(
        launch.launch_command_parser().parse_args(arguments)
    )
    framework, options = plan["sharding"].values()
    assert int(parsed.fsdp_version) == (1 if framework == "fsdp1" else 2)
    assert parsed.fsdp_auto_wrap_policy == "TRANSFORMER_BASED_WRAP"
    assert parsed.fsdp_sharding_strategy == "FULL_SHARD"
    assert str(parsed.fsdp_offload_params).lower() == str(bool(options)).lower()


SMALL = "--model_name_or_path meta-llama/Llama-3.2-1B --max_length 2048"
TWO, TWICE = "--per_device_train_batch_size 2", "--gradient_accumulation_steps 2"
LARGE_LORA = (
    "--model_name_or_path Qwen/Qwen2.5-14B --max_length 4096 --per_device_train_batch_size 1 "
    "--use_peft --lora_r 16 --lora_target_modules all-linear"
)


@pytest.mark.parametrize(
    ("flags", "accelerate", "peak"),
    [
        (f"{SMALL} {TWO}", fsdp(version=2, auto_wrap_policy="NO_WRAP"), 7_395_251_200),
        (
            f"{SMALL} {TWO} {TWICE}",
            fsdp(backward_prefetch="BACKWARD_PRE", **WRAPPED),
            7_223_820_288,
        ),
        (LARGE_LORA, fsdp(version=2, **WRAPPED), 8_464_568_320),
        (
            f"{SMALL} {TWO} {TWICE} --deepspeed ds.json",
            {"distributed_type": "MULTI_GPU", "num_processes": 8},
            9_001_272_832,
        ),
    ],
)
def test_the_peak_is_that_of_the_real_tool(flags, accelerate, peak, read):
    """These are from TRL 1.20, accelerate 1.16 and DeepSpeed 0.20.3, on a mock of CUDA."""
    zero = {"bf16": {"enabled": "auto"}, "zero_optimization": {"stage": 2, "overlap_comm": True}}
    launch = LAUNCH.removesuffix(FLAGS)
    job = read(f"{launch} {flags} --dtype bfloat16", accelerate, zero)
    rows = zsim.simulate(job.replace({"training.kernels": "eager"})).memory
    phases = rows.query("rank == 0 and space == 'device' and phase != 'save'").groupby("phase")
    assert phases.bytes.sum().max() == pytest.approx(peak, rel=0.01)
