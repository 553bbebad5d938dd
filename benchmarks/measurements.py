"""The published measurements in data/, as scenarios."""

from pathlib import Path
from typing import Any

import pandas as pd

from zsim.io.units import GIB

DATA = Path(__file__).parent / "data"
_SIZES = ("layers", "hidden", "heads", "kv_heads", "ffn", "vocab", "gated_mlp", "tied_embeddings")
_DEGREES = ("tensor", "pipeline", "virtual_stages", "context", "expert")
_STAGES = {"ddp": 0, "zero1": 1, "zero2": 2}

Section = dict[str, Any]


def training_runs() -> pd.DataFrame:
    """Return the published training runs."""
    return pd.read_csv(DATA / "training_runs.csv").fillna({"details": ""})


def collectives() -> pd.DataFrame:
    """Return the published timings of collectives."""
    table = pd.read_csv(DATA / "collectives.csv")
    return table.assign(device=table.gpu.str.lower())


def bus_rates() -> pd.DataFrame:
    """Return the reported rates of large all-reduces, as timings of 1 GiB on one node."""
    table = pd.read_csv(DATA / "bus_rates.csv")
    moved = 2 * (table.ranks - 1) / table.ranks * GIB
    return table.assign(
        family=table.source,
        device=table.gpu.str.lower(),
        gpus_per_node=table.ranks,
        op="all_reduce",
        size_bytes=GIB,
        time_us=moved / table.bus_gbs / 1e3,
    )


def scenario_of(run: Any) -> Section:
    """Return the scenario that describes a published run."""
    details = set(run.details.split())
    cluster = {"device": run.device, "ranks": run.gpus, "ranks_per_node": run.gpus_per_node}
    if pd.notna(run.inter_gbps_per_node):
        cluster["inter_node"] = {"bandwidth": f"{run.inter_gbps_per_node} Gbit/s"}
    if "efa" in details:
        cluster["fabric"] = "efa"
    return {
        "model": _model(run),
        "cluster": cluster,
        "training": _training(run, details),
        "optimizer": {
            "clip_norm": 1.0,
            "implementation": "foreach" if "trainer" in details else "fused",
        },
        "parallel": _parallel(run, details),
        "sharding": {"framework": run.framework} | _sharding(run, details),
    }


def _model(run: Any) -> Any:
    model: Any = {key: getattr(run, key) for key in _SIZES}
    if pd.notna(run.experts):
        model |= {"experts": run.experts, "experts_per_token": run.experts_per_token}
    if pd.notna(run.preset):
        model = run.preset
    if pd.isna(run.lora_rank):
        return model
    targets = [f"{target}_proj" for target in run.lora_targets.split()]
    adapted = {"source": model, "lora": {"rank": run.lora_rank, "targets": targets}}
    return adapted | ({"frozen_dtype": "nf4"} if "nf4" in run.details.split() else {})


def _training(run: Any, details: set[str]) -> Section:
    precision = run.precision
    if "fp32-gradients" in details and run.framework == "generic":
        precision = {"parameter": precision[:4], "gradient": "fp32", "master": "fp32"}
    keys = ("sequence_length", "micro_batch", "accumulation", "recompute", "attention", "kernels")
    return {key: getattr(run, key) for key in (*keys, "loss")} | {
        "steps": 2,
        "precision": precision,
        "compile": "compile" in details,
        "eager_kernels": ["activation"] if "eager-activation" in details else [],
        "matmul_dtype": "fp8" if "fp8" in details else None,
    }


def _parallel(run: Any, details: set[str]) -> Section:
    parallel = {key: getattr(run, key) for key in _DEGREES}
    if run.tensor > 1:
        parallel |= {"sequence": "sequence" in details, "tensor_overlap": "tp-overlap" in details}
    if run.expert > 1:
        parallel["expert_tensor"] = run.expert_tensor
    return parallel | ({"context_exchange": "all-to-all"} if "ulysses" in details else {})


def _sharding(run: Any, details: set[str]) -> Section:
    stage, keeps = _STAGES.get(run.strategy, 3), run.strategy == "shard-grad-op"
    group = {"shard_group": run.shard_group}
    if run.framework == "fsdp1":
        strategy = "SHARD_GRAD_OP" if keeps else "FULL_SHARD"
        return group | {"options": {"sharding_strategy": strategy, "no_sync": "trainer" in details}}
    if run.framework == "fsdp":
        wide = "fp32" if "fp32-reduce" in details else None
        return group | {"options": {"reshard_after_forward": not keeps, "reduce_dtype": wide}}
    if run.framework == "deepspeed":
        offload = {"device": "cpu" if "offload" in details else "none"}
        zero = {"stage": stage, "offload_optimizer": offload}
        return {"options": {run.precision[:4]: {"enabled": True}, "zero_optimization": zero}}
    if run.framework == "megatron":
        return {"options": _megatron_options(details, stage)}
    return {"stage": stage} | (group if stage else {})


def _megatron_options(details: set[str], stage: int) -> Section:
    return {
        "use_distributed_optimizer": stage == 1,
        "grad_reduce_in_fp32": "fp32-gradients" in details,
        "overlap_grad_reduce": "dp-overlap" in details,
        "overlap_param_gather": "dp-overlap" in details and stage == 1,
        "overlap_p2p_comm": "p2p-overlap" in details,
        "make_vocab_size_divisible_by": 128,
        "moe_token_dispatcher_type": "flex" if "deepep" in details else "alltoall",
    }
