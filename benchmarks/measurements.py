"""The published measurements in data/, as scenarios."""

from pathlib import Path
from typing import Any

import pandas as pd

import zsim

DATA = Path(__file__).parent / "data"
MIB = 2**20
_SIZES = ("layers", "hidden", "heads", "kv_heads", "ffn", "vocab", "gated_mlp", "tied_embeddings")
# "some_layers" does not state its fraction.
_RECOMPUTE = {"selective_op": "selective", "every_2nd_layer": 0.5, "some_layers": 0.5}

Presets = dict[str, dict[str, dict[str, float]]]
"""Constants in the shape of zsim/hardware/fitted.json."""


def _table(name: str) -> pd.DataFrame:
    table = pd.read_csv(DATA / name)
    return table.assign(device=table.gpu.str.lower())


def training_runs() -> pd.DataFrame:
    return _table("training_runs.csv")


def collectives() -> pd.DataFrame:
    return _table("collectives.csv")


def cluster_of(row: Any, ranks: int, constants: Presets | None = None) -> dict[str, Any]:
    """`constants` replaces the presets' own."""
    own = constants[row.device] if constants else {}
    network = dict(own.get("inter_node", {}))
    if pd.notna(row.inter_gbps_per_node):
        network["bandwidth"] = f"{row.inter_gbps_per_node} Gbit/s"
    return {
        "device": {"preset": row.device, **own.get("device", {})},
        "ranks": ranks,
        "ranks_per_node": row.gpus_per_node,
        "intra_node": own.get("intra_node", {}),
        "inter_node": network,
    }


def collective_seconds(row: Any, constants: Presets | None = None) -> float:
    return zsim.collective_time(cluster_of(row, row.ranks, constants), row.op, row.size_bytes)


def scenario_of(run: Any, constants: Presets | None = None) -> dict[str, Any]:
    precision = {"parameter": run.precision, "gradient": run.precision, "master": "fp32"}
    sharding = {"stage": 0}
    if run.strategy == "zero1":
        sharding = {"stage": 1, "shard_group": run.shard_group}
    elif run.strategy != "ddp":
        options = {"reshard_after_forward": run.strategy != "fsdp_shard_grad_op"}
        sharding = {"framework": "fsdp", "shard_group": run.shard_group, "options": options}
    return {
        "model": {key: getattr(run, key) for key in _SIZES},
        "cluster": cluster_of(run, run.gpus, constants),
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
