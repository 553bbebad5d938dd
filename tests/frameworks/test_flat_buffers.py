"""DeepSpeed and Megatron against their recordings and their published figures."""

from collections import Counter

import numpy as np
import pytest
from support import calls_of, on_cpu, recording, scenario, steady_collectives

import zsim

DEEPSPEED = recording("frameworks/deepspeed.json.gz")
MEGATRON = recording("frameworks/megatron.json.gz")
PUBLISHED = recording("frameworks/published.json")


def inventory_of(model, ready_order):
    rows = [dict(zip(("name", "shape", "group"), row, strict=True)) for row in model["params"]]
    seen, twins = set(), []
    for module, indices in model["forward_order"]:
        twins += [
            rows[i] | {"name": f"{module}.weight", "tied_to": rows[i]["name"]}
            for i in seen & set(indices)
        ]
        seen |= set(indices)
    return {"params": rows + twins, "ready_order": ready_order}


def deepspeed_scenario(case):
    model = inventory_of(DEEPSPEED["models"][case["model"]], case["observed"]["grad_ready_order"])
    return on_cpu(model, case["world"], {"framework": "deepspeed", "options": case["config"]})


def assert_same_slices(result, model, observed):
    ours = result.ownership[["parameter", "start", "stop", "rank"]].query("stop > start")
    theirs = [
        (model["params"][index][0], start, stop, rank)
        for rank, held in enumerate(observed["ranks"])
        for index, start, stop in held["slices"]
        if stop > start
    ]
    assert sorted(ours.itertuples(index=False, name=None)) == sorted(theirs)


def assert_same_state(result, observed):
    for column in ("master_bytes", "moment_bytes"):
        assert list(result.ranks[column]) == [rank[column] for rank in observed["ranks"]]


def recorded_calls(observed):
    def width(dtype):
        return 1 if dtype.endswith("8") else int(dtype[-2:]) // 8

    sized = (
        (op, count * width(dtype), root) for _, op, count, dtype, _, root in observed["collectives"]
    )
    return [call for call in sized if call[1] > 8]


def volumes(calls):
    totals = Counter()
    for op, size, _ in calls:
        totals[op] += size
    return totals


@pytest.mark.parametrize("case", DEEPSPEED["cases"], ids=lambda case: case["id"])
def test_deepspeed(case):
    result, observed = zsim.simulate(deepspeed_scenario(case)), case["observed"]
    assert_same_slices(result, DEEPSPEED["models"][case["model"]], observed)
    assert_same_state(result, observed)
    if case["config"]["zero_optimization"]["stage"] == 3:
        assert volumes(calls_of(result)) == pytest.approx(
            volumes(recorded_calls(observed)), rel=0.02
        )
    else:
        assert calls_of(result) == recorded_calls(observed)


@pytest.mark.parametrize(
    "case", [c for c in DEEPSPEED["cases"] if c.get("checkpoint")], ids=lambda case: case["id"]
)
def test_deepspeed_file_sizes_but_for_their_framing(case):
    files, recorded = (
        zsim.checkpoint(deepspeed_scenario(case))["files"],
        case["observed"]["checkpoint_files"],
    )
    optimizer, model = (
        [n for name, n in recorded.items() if kind in name] for kind in ("optim", "model")
    )
    framing = np.array(optimizer) - files["optimizer_bytes"]
    assert framing.min() > 0
    assert framing.max() < 8_000
    assert 0 < model[0] - files["weights_bytes"][0] < 20_000
    assert not any(files["weights_bytes"][1:])


@pytest.mark.parametrize(
    "case",
    [c for c in MEGATRON["cases"] if not c.get("shared_embedding")],
    ids=lambda case: case["id"],
)
def test_megatron(case):
    model, observed = MEGATRON["models"][case["model"]], case["observed"]
    layer_wise = case.get("layer_wise")
    data = on_cpu(
        inventory_of(model, model["grad_ready_order"]),
        case["world"],
        {
            "framework": "megatron",
            "options": case["ddp_config"],
            "partition": "snake" if layer_wise else None,
        },
        precision={"fp32": "fp32"}.get(case["dtype"], f"{case['dtype']}-master"),
        accumulation=case.get("micro_batches", 1),
    )
    result = zsim.simulate(data)
    if layer_wise or case["ddp_config"]["use_distributed_optimizer"]:
        assert_same_slices(result, model, observed)
    if not case.get("layout_only"):
        assert_same_state(result, observed)
        assert layer_wise or calls_of(result) == recorded_calls(observed)


@pytest.mark.parametrize("row", PUBLISHED["megatron_docs"]["bytes_per_param"])
@pytest.mark.parametrize("sharded", [True, False])
def test_megatron_bytes_per_parameter(row, sharded):
    precision = {
        "parameter": row["param"],
        "gradient": row["grad"],
        "master": None if row["param"] == "fp32" else "fp32",
    }
    sharding = {"framework": "megatron", "options": {"use_distributed_optimizer": sharded}}
    result = zsim.simulate(on_cpu({"parameters": 2**30}, 8, sharding, precision=precision))
    expected = row["fixed"] + row["divided_by_d"] / 8 if sharded else row["unsharded"]
    assert result.ranks.resting_bytes.max() / 2**30 == expected


@pytest.mark.parametrize("row", PUBLISHED["zero_paper"]["table1"][:12])
def test_table_one_of_the_zero_paper(row):
    for stage, column in enumerate(("os", "os_g", "os_g_p"), 1):
        result = zsim.simulate(on_cpu({"parameters": row["params"]}, row["dp"], {"stage": stage}))
        gigabytes = result.ranks.resting_bytes.max() / 1e9
        if row["params"] > 1e11:  # The paper drops the decimals of the larger models.
            gigabytes = int(gigabytes)
        assert gigabytes == pytest.approx(row[column], abs=0.051)


def deepspeed_on(ranks, stage, **cluster):
    sharding = {"framework": "deepspeed", "stage": stage}
    return scenario("gpt2", ranks, cluster, sharding=sharding, training={"accumulation": 8})


def test_two_nodes_are_slower_than_one(cli, saved):
    """transformers #3707 and DeepSpeed #5770."""
    slow = {"inter_node": {"bandwidth": "10 Gbit/s"}}
    one, two = (
        zsim.simulate(deepspeed_on(ranks, 2, **slow)).to_dict(advice=False) for ranks in (8, 16)
    )
    assert two["tokens_per_second"] < one["tokens_per_second"]
    assert (
        "Limit    the link between nodes"
        in cli("run", saved(deepspeed_on(16, 2, **slow)), "--details").out
    )
    reduced = [
        steady_collectives(zsim.simulate(deepspeed_on(16, stage)))
        .query("op == 'all_reduce'")
        .bytes.sum()
        for stage in (1, 2)
    ]
    assert reduced[1] == 8 * reduced[0]


def test_offload_moves_state_to_the_host_and_the_update_to_the_cpu():
    options = {
        "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}},
        "bf16": {"enabled": True},
    }
    result = zsim.simulate(
        scenario("gpt2", sharding={"framework": "deepspeed", "options": options})
    )
    state = result.memory.query("category in ('master', 'first moment', 'second moment')")
    assert set(state.space) == {"host"}
    assert {"gradients to host", "update on the CPU", "parameters to device"} <= set(
        result.timeline.name
    )
