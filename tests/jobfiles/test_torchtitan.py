"""torchtitan's peaks against recordings, and its rules as the source of 0.2.2 has them."""

import json
import sys
import tomllib
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from pathlib import Path

import pytest

import zsim
from zsim.io.units import GIB
from zsim.jobfiles.keys import flattened
from zsim.jobfiles.launch.settings import launch_settings
from zsim.jobfiles.planned import flat_settings
from zsim.model.profile import profiles_of
from zsim.simulation.prepare import prepare
from zsim.simulation.run import simulate

DATA = Path(__file__).parents[1] / "data"
PEAKS = json.loads((DATA / "torchtitan_peaks.json").read_text())
KEYS = json.loads((DATA / "keys/torchtitan.json").read_text())["keys"]
SHARDS, REPLICAS = (f"parallelism.data_parallel_{kind}_degree" for kind in ("shard", "replicate"))
TENSOR, PIPELINE = (f"parallelism.{axis}_parallel_degree" for axis in ("tensor", "pipeline"))
SCHEDULE, BATCH = "parallelism.pipeline_parallel_schedule", "training.local_batch_size"
MOE = {"model.name": "qwen3", "model.flavor": "30B-A3B"}


@pytest.fixture
def load(saved):
    def read(keys, ranks=8):
        keys = {"model.name": "llama3", "model.flavor": "8B"} | keys
        text = "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items())
        return zsim.load(saved(text, "train.toml"), {"cluster.ranks": ranks} if ranks else {})

    return read


def holdings(scenario):
    point = simulate(scenario).verdict.device.point
    return {holding.name: holding.bytes for holding in point.holdings}


@pytest.mark.parametrize("job", PEAKS, ids=lambda job: job["id"])
def test_the_peak_is_the_recorded_one(job, load):
    peak = sum(holdings(load(job["keys"], None)).values())
    assert peak == pytest.approx(job["peak"], rel=0.02)


@pytest.mark.parametrize("runs", [1, 2])
def test_a_stage_has_a_receive_buffer_for_every_micro_batch_of_its_schedule(runs, load):
    keys = {"training.seq_len": 8192, BATCH: 32, "training.global_batch_size": 64 * runs}
    keys |= {PIPELINE: 4, SCHEDULE: "Interleaved1F1B", "activation_checkpoint.mode": "full"}
    ledger = simulate(load(keys)).memory.ledgers("device")
    name = "receive buffers of the pipeline"
    sizes = {
        size
        for each in ledger
        for (_, own), size in each.stretches[0][2].totals.items()
        if own == name
    }
    # 32 micro-batches of 8192 x 4096 x 2 bytes: two chunks both ways, and one less at each end.
    assert sizes == {8 * GIB, 6 * GIB}


def test_a_split_model_without_fsdp_holds_plain_fp32_state(load):
    scenario = load({TENSOR: 4, PIPELINE: 2, "training.seq_len": 64})
    held = holdings(scenario)
    assert prepare(scenario).workload.precision.compute == "fp32"
    assert held["parameters"] == pytest.approx(4 * 8_030_261_248 / 8, rel=0.001)
    assert held["gradients"] == held["parameters"]
    assert not [name for name in held if "gather" in name or "scatter" in name]
    assert "mixed precision off" in scenario.origin.warnings[0]


def test_the_loss_is_compiled_apart_from_the_model(load):
    def peak(*parts):
        keys = {BATCH: 4, "training.seq_len": 8192, "activation_checkpoint.mode": "full"}
        keys |= {"compile.enable": True, "compile.components": parts}
        return sum(holdings(load(keys)).values())

    # Three fp32 copies of the logits, against the logits and their gradient in 16 bits.
    saving = (3 * 4 - 2 * 2) * 4 * 8192 * 128_256
    assert peak("model") - peak("model", "loss") == pytest.approx(saving, rel=0.05)
    assert peak() - peak("loss") == pytest.approx(saving, rel=0.05)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({REPLICAS: 8}, {"sharding.framework": "ddp", "training.precision": "bf16-autocast"}),
        ({REPLICAS: 4}, {"sharding.shard_group": 2, "training.precision": "bf16-master"}),
        ({"activation_checkpoint.selective_ac_option": "0"}, {"training.recompute": "full"}),
        ({"checkpoint.async_mode": "async"}, {"checkpoint.mode": "sharded"}),
        ({"compile.enable": True, "compile.backend": "aot_eager"}, {"training.compile": False}),
        ({"model.flavor": "8B_flex"}, {"model.parameters": 8_030_261_248}),
        (MOE | {TENSOR: 2}, {"parallel.expert_tensor": 2}),
        ({"parallelism.expert_parallel_degree": 4}, {"parallel.expert": 1}),
        (
            {"training.batch_size": 4, "training.tensor_parallel_degree": 2}
            | {"experimental.pipeline_parallel_degree": 2, "optimizer.fused": False}
            | {"experimental.pipeline_parallel_split_points": ["layers.12"]},
            {"parallel.layers": (12, 20), "parallel.tensor": 2, "training.accumulation": 4}
            | {"optimizer.implementation": "foreach", "training.kernels": "eager"},
        ),
    ],
)
def test_a_key_means_what_it_does_in_the_tool(keys, expected, load):
    assert flat_settings(prepare(load(keys))).items() >= expected.items()


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({TENSOR: 4, "training.seq_len": 2044}, "multiple of 8"),
        ({TENSOR: 2, "parallelism.enable_async_tensor_parallel": True}, "compiled model"),
        ({"activation_checkpoint.mode": "memory_budget"}, "compiled model"),
        ({"activation_checkpoint.selective_ac_option": "ops"}, "every nth block"),
        ({TENSOR: 2, REPLICAS: 4}, "only if it also shards"),
        ({PIPELINE: 2, "parallelism.pipeline_parallel_microbatch_size": 3}, "does not divide"),
        ({PIPELINE: 2, "parallelism.pipeline_parallel_layers_per_stage": 9}, "makes 4 stages"),
        ({"training.seq_length": 64}, "did you mean training.seq_len"),
    ],
)
def test_what_the_tool_would_not_start_is_refused(keys, words, load):
    with pytest.raises(zsim.ScenarioError, match=words):
        load(keys)


@pytest.mark.parametrize(
    ("keys", "gaps"),
    [
        ({"model.converters": ["quantize.linear.mx"]}, {"model.converters": "either"}),
        ({"optimizer.early_step_in_backward": True}, {"optimizer.early_step_in_backward": "less"}),
        ({PIPELINE: 2, SCHEDULE: "LoopedBFS"}, {SCHEDULE: "more"}),
        ({"quantize.linear.float8.enable_fsdp_float8_all_gather": True}, {}),
        ({"training.dataloader.num_workers": 4, "metrics.log_freq": 1, "mx.recipe_name": "a"}, {}),
    ],
)
def test_only_what_could_change_the_answer_is_a_gap(keys, gaps, load):
    assert {gap.key: gap.memory for gap in load(keys).settings.gaps} == gaps


@pytest.mark.parametrize(
    ("launch", "allocator"),
    [
        ("NGPU=8 CONFIG_FILE=train.toml ./run_train.sh", "expandable"),
        ("torchrun --nproc_per_node 8 -m torchtitan.train --job.config_file train.toml", "default"),
    ],
)
def test_only_its_own_launcher_turns_on_expandable_segments(launch, allocator, load, saved):
    load({})
    assert prepare(zsim.load(saved(launch, "go.sh"))).cluster.device.allocator == allocator


def test_a_python_config_is_refused_by_its_release(saved):
    with pytest.raises(zsim.ScenarioError, match=r"from 0\.3 on"):
        zsim.load(saved("NGPU=8 MODULE=llama3 CONFIG=llama3_8b ./run_train.sh", "go.sh"))


PLANS = [
    {"training.compile_loss": True, "training.recompute": "selective"},
    {"training.compile": True, "parallel.tensor": 2, "parallel.tensor_overlap": True},
    {"parallel.pipeline": 2, "training.accumulation": 8, "sharding.options.n_microbatches": 4},
    {"parallel.context": 2, "sharding.shard_group": 4, "checkpoint.mode": "async"},
    {"training.matmul_dtype": "fp8", "sharding.options.offload_policy": "cpu"},
]


@pytest.fixture(params=PLANS)
def written(request, load):
    launch = launch_settings(load({}).replace(request.param))
    assert launch.differences == {}
    return launch.files["train.toml"]


def test_every_written_key_is_the_release_s_own(written):
    keys = flattened(tomllib.loads(written), ())
    assert {".".join(path) for path, value in keys if not isinstance(value, dict)} <= KEYS.keys()


def test_the_tool_s_parser_takes_what_is_written(written, saved, monkeypatch):
    if not (package := find_spec("tyro") and find_spec("torchtitan")):
        pytest.skip("needs torchtitan and tyro")
    # The package's own imports need Triton, and its parser does not.
    monkeypatch.setitem(sys.modules, "torchtitan", module_from_spec(package))
    manager = import_module("torchtitan.config").ConfigManager()
    config = manager.parse_args(["--job.config_file", str(saved(written, "written.toml"))])
    assert config.model.flavor == "8B"


def test_a_new_file_says_which_release_it_is_for():
    scenario = {"model": "llama-3.1-8b", "cluster": {"ranks": 8}, "sharding": "fsdp"}
    launch = launch_settings(zsim.load(scenario | {"parallel": {"tensor": 2}}))
    assert launch.files["train.toml"].startswith("# This TOML is for torchtitan 0.2.2.")


def test_selective_recomputation_does_not_count_the_router(load):
    keys = {"model.name": "deepseek_v3", "model.flavor": "16B", "training.seq_len": 64}
    job = prepare(load(keys | {"activation_checkpoint.selective_ac_option": "op"}))
    lines = profiles_of(job.model, job.workload)[2].lines
    kept = [line.module for line in lines if line.name == "linear" and not line.recompute]
    assert [name.rpartition(".")[2] for name in kept] == [
        *("q_proj", "kv_b_proj"),
        *("gate_proj", "down_proj"),
    ]


@pytest.mark.parametrize(("degree", "is_wide"), [(8, False), (32, True)])
def test_experts_across_nodes_widen_the_range(degree, is_wide, load):
    """torchtitan #2107 took 1.7 times the simulated step with such experts."""
    keys = MOE | {"parallelism.expert_parallel_degree": degree, BATCH: 1}
    outcome = simulate(load(keys, 32))
    assert ("experts across nodes" in outcome.step_time_range.reason) == is_wide
    assert not is_wide or outcome.step_time_range.high > 23.7 / 14 * outcome.step_time
