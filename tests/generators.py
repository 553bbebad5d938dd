"""Random models and scenarios for the property tests."""

from hypothesis import strategies as st

from zsim.partition.choice import STRATEGIES
from zsim.scenario.parallel import SCHEDULES

SHARDING_STRATEGIES = [name for name in STRATEGIES if name != "replicated"]
_ONE_BLOCK = {"layers": 1, "hidden": 8, "heads": 2, "vocab": 16}
_SHAPES = st.lists(st.integers(1, 9), min_size=1, max_size=3)


@st.composite
def inventories(draw, most=9):
    """Uneven shapes in numbered blocks, with frozen tensors, groups and ties."""
    rows = [
        {
            "name": f"layers.{i // 2}.m{i % 2}.weight",
            "shape": shape,
            "requires_grad": i == 0 or draw(st.integers(0, 4)) > 0,
            "group": draw(st.integers(0, 2)),
        }
        for i, shape in enumerate(draw(st.lists(_SHAPES, min_size=1, max_size=most)))
    ]
    if draw(st.booleans()):
        twin = draw(st.sampled_from(rows))
        rows.append({"name": "head.weight", "shape": twin["shape"], "tied_to": twin["name"]})
    return {"params": rows}


def _some(**choices):
    return st.fixed_dictionaries({}, optional=choices)


@st.composite
def tuned(draw, source):
    """`source` with adapters, a reference model or both, in any dtypes."""
    model = {"source": source, "reference": True}
    if draw(st.integers(0, 3)):
        model["reference"] = draw(st.booleans())
        model["frozen_dtype"] = draw(st.sampled_from(["nf4", "int8", "bf16", "fp32"]))
        model["lora"] = {"rank": 2, "dtype": draw(st.sampled_from([None, "fp32", "bf16"]))}
        model["lora"]["targets"] = draw(st.sampled_from(["all-linear", "v_proj"]))
        model["lora"]["dropout"] = draw(st.sampled_from([0, 0.1]))
        model["lora"]["reference_pass"] = not model["reference"] and draw(st.booleans())
    if model.get("frozen_dtype") == "nf4":
        model["double_quantization"] = draw(st.booleans())
    return model


def _kernels(model):
    is_quantized = model.get("frozen_dtype") in ("nf4", "int8")
    return _some(
        kernels=st.sampled_from(["eager", "fused"]),
        eager_kernels=st.sampled_from(["norm", "rotary", "activation"]),
        loss=st.sampled_from(["full", "in-place", "chunked", "fused", "tiled", "log-probs"]),
        matmul_dtype=st.just(None if is_quantized else "fp8"),
        document_length=st.integers(1, 20),
    )


def _divisors(ranks):
    return st.sampled_from([n for n in range(ranks, 0, -1) if ranks % n == 0])


def _flags(*names):
    return {name: st.booleans() for name in names}


@st.composite
def generic_shardings(draw, ranks, strategy=None):
    stage = draw(st.sampled_from([1, 2, 3, 0]))
    options = _some(
        gradient_sync=st.sampled_from(["all-reduce", "reduce-scatter"]),
        parameter_sync=st.sampled_from(["broadcast", "all-gather"]),
        bucket_size=st.integers(1, 400),
        **_flags("overlap", "equal_shares", "overlap_parameters"),
    )
    return {
        "stage": stage,
        "partition": strategy or draw(st.sampled_from(SHARDING_STRATEGIES)),
        "shard_group": draw(_divisors(ranks)) if stage else 1,
        "options": draw(options),
    }


def _options(framework, ranks):
    ddp = _flags("gradient_as_bucket_view", "find_unused_parameters", "static_graph", "no_sync")
    ddp["bucket_cap_mb"] = st.floats(1e-5, 1e-3)
    size = st.integers(1, 300)
    offload = st.sampled_from([{"device": "cpu"}, {"device": "none"}])
    zero = _some(
        stage=st.integers(0, 3),
        reduce_bucket_size=size,
        sub_group_size=size,
        prefetch_bucket_size=size,
        param_persistence_threshold=st.integers(0, 20),
        max_reuse_distance=size,
        max_live_parameters=size,
        zero_hpz_partition_size=_divisors(ranks),
        offload_optimizer=offload,
        offload_param=offload,
        **_flags("contiguous_gradients", "overlap_comm", "reduce_scatter"),
        **_flags("use_multi_rank_bucket_allreduce", "round_robin_gradients"),
    )
    return {
        "ddp": _some(**ddp),
        "torch-zero": _some(**ddp, **_flags("parameters_as_bucket_view")),
        "fsdp": _some(
            forward_prefetch=st.integers(0, 2),
            backward_prefetch=st.integers(0, 2),
            offload_policy=st.sampled_from(["none", "cpu"]),
            wrap=st.sampled_from(["blocks", "blocks-and-ends", "ends", "none"]),
            **_flags("reshard_after_forward", "requires_gradient_sync"),
            **_flags("wrap_one_rank", "early_stop", "checkpoint_submodules", "loss_after_forward"),
        ),
        "fsdp1": _some(
            sharding_strategy=st.sampled_from(["FULL_SHARD", "SHARD_GRAD_OP"]),
            backward_prefetch=st.sampled_from(["backward_pre", "backward_post", "no_prefetch"]),
            wrap=st.sampled_from(["blocks", "none"]),
            **_flags("use_orig_params", "cpu_offload", "no_sync"),
        ),
        "deepspeed": st.fixed_dictionaries(
            {"zero_optimization": zero},
            optional={"data_types": st.just({"grad_accum_dtype": "fp32"})},
        ),
        "megatron": _some(
            bucket_size=size,
            **_flags("grad_reduce_in_fp32", "overlap_grad_reduce", "overlap_param_gather"),
        ),
    }[framework]


@st.composite
def scenarios(draw, framework, strategy=None):
    ranks = draw(st.sampled_from([4, 2, 3, 6, 1, 5, 7, 8, 9]))
    rules = ["adamw", "adam", "sgd", "sgd-momentum", "lamb", "adamw-8bit"]
    rules += ["muon"] if framework != "megatron" else []
    rules += ["adafactor"] if framework in ("ddp", "torch-zero") else []  # Tensors stay whole.
    rule, model = draw(st.sampled_from(rules)), draw(inventories() | tuned(_ONE_BLOCK))
    kernels = draw(_kernels(model)) if "source" in model else {}
    if framework == "generic":
        sharding = draw(generic_shardings(ranks, strategy))
    else:
        sharding = {"framework": framework, "options": draw(_options(framework, ranks))}
    if framework in ("torch-zero", "fsdp", "fsdp1", "megatron"):
        sharding["shard_group"] = draw(_divisors(ranks))
    if framework == "fsdp1" and (
        sharding["options"].get("wrap") == "none"
        or any("tied_to" in row for row in model.get("params", ()))
    ):
        sharding["options"]["use_orig_params"] = True  # The root may mix frozen and trained.
    return {
        "model": model,
        "cluster": {"ranks": ranks, "ranks_per_node": draw(st.integers(1, 4))},
        "training": {
            "accumulation": draw(st.integers(1, 4)),
            "precision": draw(st.sampled_from(["bf16-master", "fp16-master", "fp32"])),
            "recompute": draw(st.sampled_from(["none", "full", 0.5])),
            **kernels,
        },
        "optimizer": {
            "name": rule,
            "paged": rule.startswith("adam") and draw(st.booleans()),
            "clip_norm": draw(st.sampled_from([1.0, None])),
            "gather": draw(st.sampled_from(["all-gather", "all-to-all"])),
        },
        "sharding": sharding,
    }


@st.composite
def meshes(draw):
    """Small layouts over every axis that their framework accepts."""
    framework = draw(st.sampled_from(["generic", "fsdp", "megatron"]))
    tensor, context, data = (draw(st.integers(1, 2)) for _ in range(3))
    pipeline = draw(st.sampled_from([2, 3, 1]))
    schedule = "1f1b" if framework == "megatron" else draw(st.sampled_from(SCHEDULES))
    chunks = {"gpipe": 1, "zero-bubble-v": 2, "dualpipe-v": 2}.get(schedule)
    chunks = (chunks or draw(st.sampled_from([1, 2, 4]))) if pipeline > 1 else 1
    parallel = {"tensor": tensor, "context": context, "pipeline": pipeline}
    parallel |= {"virtual_stages": chunks, "schedule": schedule}
    model = {"layers": max(1, pipeline * chunks + draw(st.integers(-2, 2))), "hidden": 16}
    model |= {"heads": 4, "vocab": 32, "tied_embeddings": draw(st.booleans())}
    if draw(st.booleans()):
        model |= {"experts": 4, "experts_per_token": 2}
        parallel["expert"] = draw(_divisors(context * data))
    if framework == "generic":
        sharding = draw(generic_shardings(1)) | {"shard_group": None}
    else:
        sharding = {"framework": framework, "options": draw(_options(framework, 1))}
    if framework == "megatron":
        flags = _flags("align_grad_reduce", "align_param_gather", "overlap_p2p_comm")
        sharding["options"] |= draw(_some(**flags))
        dispatchers = ["allgather", "alltoall"] + ["flex"] * (parallel.get("expert", 1) > 1)
        sharding["options"]["moe_token_dispatcher_type"] = draw(st.sampled_from(dispatchers))
    rules = ["adamw"] if framework == "megatron" else ["adamw", "muon", "lamb"]
    model = draw(st.just(model) | tuned(model))
    return {
        "model": model,
        "cluster": {"ranks": tensor * context * data * pipeline},
        "parallel": parallel,
        "training": {
            "sequence_length": 16,
            "accumulation": pipeline * draw(st.integers(2, 3)),
            "recompute": draw(st.sampled_from(["none", "full"])),
            **draw(_kernels(model)),
        },
        "optimizer": {
            "name": draw(st.sampled_from(rules)),
            "clip_norm": draw(st.sampled_from([1.0, None])),
            "gather": draw(st.sampled_from(["all-gather", "all-to-all"])),
        },
        "sharding": sharding,
    }
