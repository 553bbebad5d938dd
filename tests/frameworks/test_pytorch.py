"""ddp, torch-zero and fsdp against recordings of PyTorch, and its published recipe."""

import numpy as np
import pandas as pd
import pytest
from support import (
    DATA,
    calls_of,
    inventory,
    layout_of,
    on_cpu,
    recording,
    scenario,
    steady_collectives,
)

import zsim

RUNS = [(file, run) for file in recording("frameworks/torch_runs.json.gz") for run in file["runs"]]
MODELS = recording("frameworks/torch_models.json.gz")
EDGES = [
    case
    for case in recording("frameworks/zero_edges.json")
    if len(set(case["dtypes"])) == 1 and "same tensor" not in case["name"]
]
GROUPS = {
    "single": "single",
    "decay_no_decay": "decay",
}


def numbered(params, grouping):
    def number(row):
        return (
            0
            if grouping == "single"
            else int((len(row["shape"]) < 2) ^ (grouping == "no_decay_decay"))
        )

    return [row | {"group": number(row)} for row in params]


def replay(file, setup):
    model = {
        "params": numbered(file["params"], setup.get("groups", "single")),
        "ready_order": file["ready_order"],
    }
    framework = {"fsdp2": "fsdp", "zero": "torch-zero", "ddp": "ddp"}
    used = [key for key in framework if key in setup]
    options = {name: value for key in used for name, value in setup[key].items()}
    if policy := setup.get("mp_policy"):
        options["reduce_dtype"] = policy["reduce_dtype"]
    data = on_cpu(
        {"source": model, "frozen": setup.get("frozen", [])},
        file["world"],
        {"framework": framework[used[0]], "options": options},
        {"name": setup["optimizer"], "implementation": "for-loop"},
        precision="bf16-master" if policy else "fp32",
    )
    return zsim.simulate(data)


@pytest.mark.parametrize(
    ("file", "run"), RUNS, ids=[f"{f['world']}-{r['setup']['name']}" for f, r in RUNS]
)
def test_a_recorded_step(file, run):
    result, phases = replay(file, run["setup"]), [p for p in run["phases"] if p["step"] == 3]
    calls = [(op, size, root) for p in phases for op, size, _, root in p["collectives"] if size > 8]
    assert calls_of(result) == calls
    counters = 4 * len(file["params"])
    np.testing.assert_allclose(result.ranks.moment_bytes, phases[-1]["state_bytes"], atol=counters)
    np.testing.assert_allclose(result.ranks.resting_bytes, phases[-1]["live_bytes"], rtol=0.02)


@pytest.mark.parametrize("case", EDGES, ids=lambda case: case["name"])
def test_zero_redundancy_corner(case):
    model = inventory(*case["numel"], frozen=case.get("frozen", ()))
    for number, members in enumerate(case["groups"] + case.get("added_groups", [])):
        for index in members:
            model["params"][index]["group"] = number
    sharding = {
        "framework": "torch-zero",
        "options": {"parameters_as_bucket_view": "bucket_view" in case},
    }
    precision = "fp32" if case["dtypes"][0] == "float32" else "bf16-true"
    result = zsim.simulate(on_cpu(model, case["world"], sharding, precision=precision))
    assert list(result.ownership["rank"]) == case["owner"]
    sent = steady_collectives(result, smallest=0).query("op == 'broadcast'")
    assert list(zip(sent.bytes, sent.root, strict=True)) == [
        (n, root) for _, n, _, root in case["collectives"]
    ]


@pytest.mark.parametrize("name", MODELS)
def test_owners_buckets_and_rows_of_real_models(name):
    for case in (case for case in MODELS[name]["zero"] if case["groups"] in GROUPS):
        data = scenario(
            name, case["world"], sharding="torch-zero", optimizer={"groups": GROUPS[case["groups"]]}
        )
        layout = layout_of(data)
        assert [layout.ownership[t].rank for t in layout.job.model.tensors] == case["owner"]
    for case in MODELS[name]["ddp"]["cases"]:
        sharding = {"framework": "ddp", "options": {"bucket_cap_mb": case["bucket_cap_mb"]}}
        precision = "fp32" if case["dtype"] == "float32" else "bf16-true"
        calls = calls_of(zsim.simulate(on_cpu(name, 2, sharding, precision=precision)))
        assert [size for _, size, _ in calls] == case["rebuilt_bytes"]
    for case in MODELS[name]["fsdp2"]:
        layout = layout_of(scenario(name, case["world"], sharding="fsdp"))
        for shard in case["shapes"]:
            tensor = next(t for t in layout.job.model.tensors if list(t.shape) == shard["shape"])
            rows = layout.ownership.owned([tensor]) * tensor.shape[0] // tensor.elements
            assert rows.tolist() == shard["rank_rows"]
            assert layout.ownership.stored([tensor]).max() == shard["padded_numel"]


@pytest.mark.parametrize("row", list(pd.read_csv(DATA / "memory_mlp.csv").itertuples()))
def test_the_recipe_saves_a_fifth_not_a_half(row):
    shapes = {"weight": [row.width, row.width], "bias": [row.width]}
    params = [
        {"name": f"{i}.{n}", "shape": s}
        for i in range(row.linear_layers)
        for n, s in shapes.items()
    ]
    data = scenario(
        {"params": params},
        row.ranks,
        sharding="ddp" if row.strategy == "ddp" else "torch-zero",
        optimizer={"name": "adam", "implementation": "for-loop"},
        training={
            "steps": 1,
            "precision": "fp32",
            "activation_memory": row.batch * row.width * 4 * row.linear_layers,
        },
    )
    live = zsim.simulate(data).memory.query("rank == 0 and space == 'device'")
    phase = {
        "model": "init",
        "ddp_wrap": "init",
        "backward": "backward",
        "optimizer_step": "update",
    }
    live = live[live.phase == phase[row.after]]
    if row.after == "model":
        live = live[live.category == "parameter"]
    assert live.bytes.sum() / 1e6 == pytest.approx(row.peak_alloc_mb_1e6, rel=0.08)


def test_overlap_with_ddp_deals_buckets_to_ranks_in_turn():
    """Five tensors of 1 MiB make five buckets, last tensor first; bucket i goes to rank i mod 3."""
    sharding = {
        "framework": "torch-zero",
        "options": {"overlap_with_ddp": True, "bucket_cap_mb": 1},
    }
    result = zsim.simulate(on_cpu(inventory(*[2**18] * 5), 3, sharding, precision="fp32"))
    assert list(result.ownership["rank"]) == [1, 0, 2, 1, 0]
    assert [root for op, _, root in calls_of(result) if op == "broadcast"] == [0, 1, 2, 0, 1]


def test_fsdp_stores_an_eighth_of_eight_stacked_experts_on_each_of_64_ranks():
    result = zsim.simulate(on_cpu(inventory((8, 32, 16)), 64, "fsdp"))
    assert set(result.ranks.master_bytes) == {32 * 16 * 4}
    assert (result.ranks.owned_elements > 0).sum() == 8


def test_fsdp_hybrid_all_reduces_each_shard_over_the_replicas():
    sharding = {"framework": "fsdp", "shard_group": 2}
    calls = steady_collectives(zsim.simulate(on_cpu(inventory((8, 10)), 6, sharding)))
    expected = [("all_gather", 160, 2), ("reduce_scatter", 160, 2), ("all_reduce", 80, 3)]
    assert list(zip(calls.op, calls.bytes, calls.group_size, strict=True)) == expected


def test_fsdp_without_synchronization_reduces_once():
    def reductions(synchronizes):
        sharding = {"framework": "fsdp", "options": {"requires_gradient_sync": synchronizes}}
        calls = calls_of(zsim.simulate(on_cpu(inventory((8, 10)), 2, sharding, accumulation=4)))
        return sum(op == "reduce_scatter" for op, _, _ in calls)

    assert (reductions(True), reductions(False)) == (4, 1)
