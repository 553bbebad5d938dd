"""Megatron-LM's flags. The expected values are from its `arguments.py` and Megatron-Core."""

import json
import re
from pathlib import Path

import pytest

import zsim
from zsim.jobfiles.launch.settings import launch_settings

RECORDED = json.loads((Path(__file__).parents[1] / "data/keys/megatron.json").read_text())["keys"]
LAYERS, HIDDEN, LENGTH = 4, 256, 128
GPT = (
    f"torchrun --nproc-per-node 4 pretrain_gpt.py --num-layers {LAYERS} --hidden-size {HIDDEN} "
    f"--num-attention-heads 8 --seq-length {LENGTH} --max-position-embeddings 512 --bf16 "
    "--micro-batch-size 1 --tokenizer-type NullTokenizer --vocab-size 1024 --hidden-dropout 0"
)
AWARE = "--use-distributed-optimizer --use-precision-aware-optimizer"
FULL = "--recompute-granularity full --recompute-method uniform --recompute-num-layers"


@pytest.fixture
def read(saved):
    return lambda flags="", **given: zsim.load(saved(f"{GPT} {flags}\n", "job.sh"), given)


def gaps_of(scenario):
    return {(gap["key"], gap["memory"]) for gap in zsim.simulate(scenario).gaps}


def peak_of(scenario):
    return zsim.simulate(scenario).ranks.steady_peak_bytes.max()


def test_an_ordinary_script_has_no_gap(read):
    flags = (
        "--lr 1e-4 --rotary-base 500000 --data-path d --save s --save-interval 9 --log-params-norm"
    )
    assert gaps_of(read(flags)) == set()


@pytest.mark.parametrize(
    ("flags", "key", "memory"),
    [
        ("--hybrid-override-pattern MGM-", "hybrid-override-pattern", "either"),
        ("--use-megatron-fsdp", "use-megatron-fsdp", "less"),
        ("--mtp-num-layers 1", "mtp-num-layers", "more"),
        ("--multi-latent-attention", "multi_latent_attention", "either"),
        ("--recompute-activations --recompute-modules mlp", "recompute-modules", "less"),
        (f"{FULL} 2", "recompute_num_layers", "more"),
        (f"{AWARE} --exp-avg-dtype fp8", "exp_avg_dtype", "either"),
        ("--zero-stage 3", "zero-stage", "either"),
    ],
)
def test_what_is_not_modelled_is_a_gap(read, flags, key, memory):
    assert (key, memory) in gaps_of(read(flags))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--fp16", "bf16 is on too"),
        ("--tp-comm-overlap --sequence-parallel", "2 tensor ranks"),
        ("--use-distributed-optimizer --overlap-param-gather", "needs overlap_grad_reduce"),
        ("--recompute-granularity full", "needs recompute_method"),
        ("--recompute-activations --recompute-num-layers 1", "does not take this"),
        ("--exp-avg-dtype bf16", "needs use_precision_aware_optimizer"),
        ("--use-distributed-optimizer --optimizer-cpu-offload", "needs --use-precision-aware"),
        ("--optimizer dist_muon --use-distributed-optimizer", "Muon does not take this"),
        ("--pipeline-model-parallel-size 2 --num-layers 5", "5 blocks do not divide"),
        ("--seq-length 1024", "exceeds --max-position-embeddings"),
        ("--sequence-paralel", "did you mean sequence_parallel"),
    ],
)
def test_a_job_that_megatron_stops_is_refused(read, flags, message):
    with pytest.raises(zsim.ScenarioError, match=message):
        read(flags)


def test_local_layers_have_neither_flash_attention_nor_fused_adam(read):
    data = read("--transformer-impl local").data
    assert data["training"]["attention"] == "unfused"
    assert data["optimizer"]["implementation"] == "foreach"


@pytest.mark.parametrize(
    ("flags", "master", "moments"),
    [
        ("--use-distributed-optimizer", 4, 8),
        (AWARE, 2, 8),
        (f"{AWARE} --exp-avg-dtype bf16 --exp-avg-sq-dtype bf16", 2, 4),
    ],
)
def test_the_optimizer_s_bytes_for_each_weight(read, flags, master, moments):
    result = zsim.simulate(read(flags))
    ranks, weights = result.ranks, result.trainable_parameters
    assert ranks.master_bytes.sum() == master * weights
    assert ranks.moment_bytes.sum() == moments * weights


def test_dropout_is_on_by_default_and_saves_two_masks_a_block(saved):
    script = GPT.replace("--vocab-size 1024", "--vocab-size 1024 --micro-batch-size 64")
    without = peak_of(zsim.load(saved(script, "a.sh")))
    default = peak_of(zsim.load(saved(script.replace("--hidden-dropout 0", ""), "b.sh")))
    assert default - without == (2 * LAYERS + 1) * 64 * LENGTH * HIDDEN


def test_saves_and_resumes_are_read(read):
    flags = "--save s --save-interval 50 --load s --dist-ckpt-optim-fully-reshardable"
    saves = read(flags).data["checkpoint"]
    assert saves == {"mode": "fully_reshardable", "interval": "50 steps", "resume": "host"}
    assert "resume" not in read(f"{flags} --finetune").data["checkpoint"]


MESH = {"tensor": 2, "pipeline": 2, "virtual_stages": 2}
NARROW = {"parameter": "bf16", "gradient": "fp32", "master": "fp32", "moments": "bf16"}


@pytest.mark.parametrize(
    "changes",
    [
        {"parallel": MESH, "sharding.options.overlap_p2p_comm": True, "training.accumulation": 2},
        {"parallel": {"context": 2, "context_exchange": "all-gather"}},
        {"parallel": {"pipeline": 2, "layers": [13, 11]}, "training.recompute": "full"},
        {"optimizer.name": "muon", "checkpoint.mode": "async"},
        {"sharding.options.optimizer_cpu_offload": True},
        {"sharding.options.use_precision_aware_optimizer": True, "training.precision": NARROW},
    ],
)
def test_a_new_script_has_only_recorded_flags_and_none_of_the_model_s(changes):
    job = {"model": "qwen2.5-0.5b", "cluster": {"ranks": 8}, "sharding": {"framework": "megatron"}}
    launch = launch_settings(zsim.load(job, changes))
    flags = launch.files["pretrain.sh"].partition("pretrain_gpt.py")[2]
    written = {name.replace("-", "_") for name in re.findall(r"--([\w-]+)", flags)}
    assert {"micro_batch_size", "seq_length"} <= written <= RECORDED.keys()
    assert not written & {"num_layers", "hidden_size", "swiglu", "position_embedding_type"}
    assert launch.differences == {}
