"""Megatron-Core's and PyTorch's own runs on a mesh."""

from collections import Counter

import pytest
from support import recording

import zsim
from zsim.simulation.prepare import prepare

MEGATRON, TORCH = (recording(f"parallel/{name}.json.gz") for name in ("megatron", "torch"))
OF_THE_MODEL = {"normalization", "add_bias_linear", "position_embedding_type", "clip_grad"}
# Megatron-Core refuses these; zsim deals uneven blocks, and fills in what the script would.
ACCEPTED = (
    "layers-by-",
    "more-stages-than-layers",
    "vocab-by-tp-unpadded",
    "sp-without-tp",
    "plain-overlap-p2p",
    "top1-after-softmax",
    "expert-bias-with-etp",
    "full-recompute-without-method",
)
SCHEDULES = {
    "GPipe": "gpipe",
    "1F1B": "1f1b",
    "Interleaved1F1B": "1f1b",
    "InterleavedZeroBubble": "zero-bubble",
    "ZBVZeroBubble": "zero-bubble-v",
    "DualPipeV": "dualpipe-v",
}


def each(name):
    return pytest.mark.parametrize("case", MEGATRON[name], ids=lambda case: case["id"])


def megatron(case):
    stated = {key: value for key, value in case["megatron"].items() if value is not None}
    model = case["model"] | ({"biases": True} if stated.get("add_bias_linear") else {})
    if stated.get("position_embedding_type") == "learned_absolute":
        model["positions"] = case["sequence_length"]
    options = {key: value for key, value in stated.items() if key not in OF_THE_MODEL} | {
        "tensor_model_parallel_size": case["tp"],
        "sequence_parallel": case["sequence_parallel"],
        "context_parallel_size": case["cp"],
        "pipeline_model_parallel_size": case["pp"],
        "virtual_pipeline_model_parallel_size": case["virtual_stages"],
        "expert_model_parallel_size": case["ep"],
        "expert_tensor_parallel_size": case["etp"],
    }
    training = {
        "steps": 2,
        "sequence_length": case["sequence_length"],
        "micro_batch": case["micro_batch"],
        "accumulation": case["micro_batches"],
        "precision": "fp32" if case["dtype"] == "fp32" else f"{case['dtype']}-master",
        "recompute": case["recompute"].replace("selective", "attention"),
    }
    return {
        "model": model,
        "cluster": {"ranks": case["world"]},
        "training": training,
        "sharding": {"framework": "megatron", "options": options},
    }


def torch_pipeline(case):
    if case["pp"] == 1:
        return {}
    schedule = SCHEDULES[case["schedule"]]
    return {"pipeline": case["pp"], "virtual_stages": case["stages_per_rank"], "schedule": schedule}


def actions(data):
    pipeline = prepare(zsim.load(data)).pipeline
    return [[list(action) for action in pipeline.slots(r)] for r in range(pipeline.ranks)]


def volumes(calls, least):
    totals = Counter()
    for op, size, members in calls:
        if size > least:
            totals[op[:4] if op.startswith(("send", "recv")) else (op, members)] += size
    return totals


def simulated_volumes(result, rank, least):
    rows = result.collectives_of(rank)
    rows = rows[rows.phase.isin(["forward", "backward", "update"]) & (rows.step == 2)]
    return volumes(zip(rows.op, rows.bytes, rows.group_size, strict=True), least)


@each("schedules")
def test_megatrons_order_of_passes(case):
    assert actions(megatron(case)) == [stage["passes"] for stage in case["observed"]["stages"]]


@each("refusals")
def test_megatrons_refusals(case):
    if case["observed"]["refused"] and not case["id"].startswith(ACCEPTED):
        with pytest.raises(zsim.ScenarioError, match=r"^(?!.*unknown)"):
            prepare(zsim.load(megatron(case)))
    else:
        assert prepare(zsim.load(megatron(case))).mesh.size("tensor") == case["tp"]


@each("layouts")
def test_megatrons_state_on_each_rank(case):
    ranks = zsim.simulate(megatron(case)).ranks
    columns = ["parameter_elements", "master_bytes", "moment_bytes"]
    for kind in case["observed"]["rank_kinds"]:
        held = [
            kind["dense"][key] + kind.get("expert", {}).get(key, 0)
            for key in ("params", *columns[1:])
        ]
        assert ranks.loc[kind["ranks"], columns].to_numpy().tolist() == [held] * len(kind["ranks"])


@each("traffic")
def test_megatrons_traffic(case):
    result = zsim.simulate(megatron(case))
    for kind in case["observed"]["rank_kinds"]:
        recorded = volumes(((e[1], e[2], e[4]) for e in kind["events"]), 8)
        assert simulated_volumes(result, kind["ranks"][0], 8) == pytest.approx(recorded, rel=0.02)


def test_pytorchs_order_of_passes_and_refusals():
    for case in TORCH["schedules"]:
        layers = 2 * case["pp"] * case["stages_per_rank"]
        data = {
            "model": {"layers": layers, "hidden": 16, "heads": 2, "vocab": 10},
            "cluster": {"ranks": case["world"]},
            "training": {"accumulation": case["micro_batches"]},
            "parallel": torch_pipeline(case),
            "sharding": "fsdp",
        }
        if case.get("refused"):
            with pytest.raises(zsim.ScenarioError, match="the nearest that works"):
                actions(data)
        else:
            assert actions(data) == [
                [[kind, batch, stage // case["pp"]] for kind, batch, stage in ran]
                for ran in case["actions"]
            ]


@pytest.mark.parametrize("case", TORCH["parallel"])
def test_fsdps_state_and_traffic(case):
    options = {key: case[key] for key in ("loss_parallel", "reshard_after_forward", "reduce_dtype")}
    training = {
        key: case[key] for key in ("sequence_length", "micro_batch", "precision", "recompute")
    }
    result = zsim.simulate(
        {
            "model": case["model"],
            "cluster": {"ranks": case["world"]},
            "training": training | {"accumulation": case["micro_batches"], "steps": 2},
            "parallel": {"tensor": case["tp"], "sequence": case["sequence_parallel"]}
            | torch_pipeline(case),
            "sharding": {
                "framework": "fsdp",
                "shard_group": case["dp_shard"],
                "options": options | {"wrap": "blocks-and-ends"},
            },
        }
    )
    for rank in case["ranks"]:
        assert result.ranks.moment_bytes[rank["rank"]] == rank["state_bytes"]
    for step in case["steps"]:
        # A norm travels as one number per tensor there, and as one number here.
        recorded = volumes(((op, size, n) for _, op, size, _, n in step["collectives"]), 256)
        simulated = simulated_volumes(result, step["rank"], 256)
        for key in {*recorded, *simulated}:
            assert simulated[key] == pytest.approx(recorded[key], abs=0.01 * recorded.total())
