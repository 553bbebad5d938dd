"""The published measurements in data/, as scenarios."""

from pathlib import Path
from typing import Any

import pandas as pd

DATA = Path(__file__).parent / "data"
_SIZES = ("layers", "hidden", "heads", "kv_heads", "ffn", "vocab", "gated_mlp", "tied_embeddings")
# "some_layers" does not state its fraction.
_RECOMPUTE = {"selective_op": "selective", "every_2nd_layer": 0.5, "some_layers": 0.5}


def _table(name: str) -> pd.DataFrame:
    table = pd.read_csv(DATA / name)
    return table.assign(device=table.gpu.str.lower())


def training_runs() -> pd.DataFrame:
    return _table("training_runs.csv")


def collectives() -> pd.DataFrame:
    return _table("collectives.csv")


def cluster_of(run: Any) -> dict[str, Any]:
    cluster = {"device": run.device, "ranks": run.gpus, "ranks_per_node": run.gpus_per_node}
    if pd.notna(run.inter_gbps_per_node):
        cluster["inter_node"] = {"bandwidth": f"{run.inter_gbps_per_node} Gbit/s"}
    return cluster


def scenario_of(run: Any) -> dict[str, Any]:
    precision = {"parameter": run.precision, "gradient": run.precision, "master": "fp32"}
    sharding = {"stage": 0}
    if run.strategy == "zero1":
        sharding = {"stage": 1, "shard_group": run.shard_group}
    elif run.strategy != "ddp":
        options = {"reshard_after_forward": run.strategy != "fsdp_shard_grad_op"}
        sharding = {"framework": "fsdp", "shard_group": run.shard_group, "options": options}
    return {
        "model": {key: getattr(run, key) for key in _SIZES},
        "cluster": cluster_of(run),
        "training": {
            "steps": 2,
            "sequence_length": run.seq_len,
            "micro_batch": run.micro_batch,
            "accumulation": run.grad_accum,
            "recompute": _RECOMPUTE.get(run.act_ckpt, run.act_ckpt),
            "attention": run.attention,
            "compile": bool(run.compile),
            "precision": precision | ({"gradient": "fp32"} if run.fp32_gradients else {}),
        },
        "optimizer": {"clip_norm": 1.0},
        "sharding": sharding,
    }
