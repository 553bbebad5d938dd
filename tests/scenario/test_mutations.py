"""Whatever a reader is fed, it gives a result or a ScenarioError."""

import json
from contextlib import suppress
from copy import deepcopy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from measured import nccl_log, profiler_trace
from support import SMALL_MODEL, recording, scenario

import zsim
from zsim.calibration.fit import calibrate, read_measurements
from zsim.jobfiles.reading import Given, compose

ODD = [
    None,
    True,
    0,
    -1,
    1,
    3,
    0.5,
    1e-20,
    1e18,
    10**40,
    float("nan"),
    float("inf"),
    "",
    "auto",
    "1e999",
    "a/b",
    "\0",
    "$\\x",
    [],
    [[]],
    [1],
    {},
    {"a": 1},
    {1: 2},
]
INVENTORY = {
    "version": 1,
    "params": [
        {"name": "layers.0.a", "shape": [4, 3], "group": 0, "requires_grad": True, "dtype": "fp32"},
        {"name": "layers.1.b", "shape": [5]},
        {"name": "head", "shape": [4, 3], "tied_to": "layers.0.a"},
    ],
    "ready_order": [1, 0],
}
LINK = {"bandwidth": "5 GB/s", "latency": "1 us", "efficiency": 0.5}
EVERYTHING = scenario(
    {"source": SMALL_MODEL, "frozen": ["*norm*"], "lora": {"rank": 2, "targets": ["q_proj"]}},
    4,
    {
        "device": {"preset": "h200", "memory": "1 GiB", "peak_flops": 1e12},
        "ranks_per_node": 2,
        "inter_node": LINK,
    }
    | {"stragglers": {"1": 1.5}, "jitter": 0.1, "seed": 1, "storage": {"bandwidth": "1 GB/s"}},
    training={
        "steps": 2,
        "sequence_length": 8,
        "micro_batch": 2,
        "accumulation": 2,
        "recompute": 0.5,
        "precision": "fp32",
    },
    optimizer={
        "name": "adam",
        "clip_norm": 1,
        "groups": [{"match": "*lora_A*", "lr": 0.1, "name": "a"}],
    },
    sharding={
        "stage": 2,
        "shard_group": 2,
        "partition": {"strategy": "round-robin", "stride": 1, "groups": {"a": "hybrid"}},
        "options": {"bucket_size": 9},
    },
    checkpoint={
        "mode": "async",
        "target_rank": 0,
        "resume": "host",
        "export": "gather",
        "timeout": 5,
    },
)
ZERO = {
    "stage": 3,
    "reduce_bucket_size": 50,
    "sub_group_size": 9,
    "zero_hpz_partition_size": 2,
    "offload_param": {"device": "cpu"},
}
DS_CONFIG = {
    "zero_optimization": ZERO,
    "bf16": {"enabled": True},
    "train_batch_size": 8,
    "optimizer": {"type": "SGD", "params": {"momentum": 0.9}},
}
ACCELERATE = {
    "distributed_type": "FSDP",
    "num_processes": 2,
    "num_machines": 1,
    "mixed_precision": "bf16",
    "fsdp_config": {"fsdp_sharding_strategy": 4, "fsdp_offload_params": True},
}
CONFIG = {
    k: v
    for k, v in recording("activations.json.gz")["families"]["mixtral"]["config"].items()
    if isinstance(v, int)
}


def places(data):
    for key in (
        data if isinstance(data, dict) else range(len(data)) if isinstance(data, list) else ()
    ):
        yield data, key
        yield from places(data[key])


@st.composite
def mutated(draw, original):
    """As text, with values replaced or removed; a text has characters replaced."""
    if isinstance(original, str):
        start = draw(st.integers(0, len(original)))
        return (
            original[:start]
            + draw(st.text('0.-e ,;"#:[{&*!|\n\tx', max_size=4))
            + original[start + draw(st.integers(0, 9)) :]
        )
    data = deepcopy(original)
    for _ in range(draw(st.integers(1, 2))):
        parent, key = draw(st.sampled_from([*places(data)] or [([0], 0)]))
        if draw(st.integers(0, 5)):
            parent[key] = deepcopy(draw(st.sampled_from(ODD)))
        else:
            del parent[key]
    return json.dumps(data)


def run(path):
    json.dumps(zsim.simulate(path).to_dict(advice=False), allow_nan=False)


def as_model(path):
    run(scenario(str(path)))


FITTED = set()


def fit(path):
    """Most mutations leave the measurements as they were, and a fit is slow."""
    if repr(measured := read_measurements([path])) not in FITTED:
        calibrate(measured)
        FITTED.add(repr(measured))


READERS = {
    "scenario.json": (EVERYTHING, run),
    "scenario.yaml": (
        "model: {parameters: 99}\ncluster:\n  ranks: 2\ntraining: {precision: fp32}\n",
        run,
    ),
    "inventory.json": (INVENTORY, as_model),
    "inventory.csv": ('name,shape,group\na.w,"4,3",0\nb.w,5,1\n', as_model),
    "sizes.json": (
        CONFIG,
        lambda path: (
            path.write_text(json.dumps(json.loads(path.read_text()) | {"model_type": "mixtral"}))
            and as_model(path)
        ),
    ),
    "ds_config.json": (
        DS_CONFIG,
        lambda path: run(
            scenario(INVENTORY, sharding={"framework": "deepspeed", "options": str(path)})
        ),
    ),
    "map.json": (
        {
            "version": 1,
            "ranks": 2,
            "tensors": {"layers.0.a": [[0, 5, 0], [5, 12, 1]], "layers.1.b": 1},
        },
        lambda path: run(scenario(INVENTORY, 2, sharding={"partition": str(path)})),
    ),
    "accelerate.yaml": (
        ACCELERATE,
        lambda path: compose(path.parent, Given(model="gpt2", accelerate=path)),
    ),
    "all_reduce.log": (
        nccl_log("new", sizes=[2**20, 2**26]).replace("node1", "node0"),
        fit,
    ),
    "trace.json": (profiler_trace("old"), fit),
}


@pytest.mark.parametrize("name", READERS)
@settings(max_examples=80)
@given(data=st.data())
def test_no_other_exception(name, saved, data):
    original, read = READERS[name]
    with suppress(zsim.ScenarioError):
        read(saved(data.draw(mutated(original)), name))


@pytest.mark.parametrize("name", READERS)
def test_the_original_is_good(name, saved):
    original, read = READERS[name]
    read(saved(original, name))
