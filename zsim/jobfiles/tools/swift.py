"""ms-swift's `swift sft`, `pt` and `rlhf`, which run Trainer. `megatron sft` is Megatron's."""

import json
from dataclasses import replace

from zsim.frameworks.deepspeed.options import BATCH_KEYS
from zsim.jobfiles.launch.plan import Plan
from zsim.jobfiles.reading import Reading
from zsim.jobfiles.tools import adapters, trainer_core, trainer_writing
from zsim.jobfiles.tools.tool import Tool

_USUAL_GLOBAL_BATCH = 16
_ON_HOST = {"device": "cpu"}
_FLAT = {"reduce_bucket_size": 200_000_000}
_STAGE_THREE = dict.fromkeys(
    ("reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold"),
    "auto",
) | {"stage3_gather_16bit_weights_on_model_save": True}
_BUILT_IN: dict[str, dict[str, object]] = {
    **{f"zero{stage}": {"stage": stage, **_FLAT} for stage in range(3)},
    "zero2_offload": {"stage": 2, **_FLAT, "offload_optimizer": _ON_HOST},
    "zero3": {"stage": 3, **_STAGE_THREE},
    "zero3_offload": {
        "stage": 3,
        **_STAGE_THREE,
        "offload_optimizer": _ON_HOST,
        "offload_param": _ON_HOST,
    },
}


def put_tuner(job: Reading, usual: str) -> None:
    """The adapters and the method, which both of its trainers spell alike."""
    keys = job.keys
    tuner = keys.word("tuner_type", "train_type", default=usual)
    if tuner.value != "full":
        targets = keys.words("target_modules", default=["all-linear"])
        adapters.put_lora(
            job, keys.count("lora_rank", default=8), targets, keys.words("modules_to_save"), 0.05
        )
    if tuner.value not in ("full", "lora"):
        job.draft.warnings.append(f"zsim does not model {tuner.value}: simulated as LoRA.")
    if job.program[-1:] == ["rlhf"]:
        method = keys.word("rlhf_type", default="dpo")
        has_pairs = method.value in ("dpo", "orpo", "simpo", "cpo", "rm")
        adapters.put_method(
            job, method, has_pairs, method.value in ("dpo", "kto"), keys.has("ref_model")
        )
    job.warn_of(
        dict.fromkeys(
            ("freeze_parameters", "freeze_parameters_ratio"), "this freezing (set model.frozen)"
        )
    )


def read(job: Reading) -> None:
    keys = job.keys
    keys.tool = "ms-swift"
    job.settle(job.put_model("model"))
    job.put_length(keys.count("packing_length", "max_length"), "--max_length")
    put_tuner(job, "lora")
    nested = keys.switch("bnb_4bit_use_double_quant", default=True)
    adapters.put_quantization(job, keys.count("quant_bits"), nested)
    _open_built_in(job)
    arguments = trainer_core.usual_arguments(job, batch=1, checkpoints=True)
    if not arguments.accumulation.is_stated:
        steps = -(-_USUAL_GLOBAL_BATCH // (arguments.batch.value * job.data_ranks))
        arguments = replace(arguments, accumulation=arguments.accumulation._replace(value=steps))
    dtype = keys.word("torch_dtype", default="bfloat16")
    if not arguments.half.value:
        half = dtype.gives({"bfloat16": "bf16", "float16": "fp16"}.get(dtype.value))
        arguments = replace(arguments, half=half)
    trainer_core.put_arguments(job, replace(arguments, loads_bf16=dtype.value == "bfloat16"))
    trainer_core.put_liger(job, keys.switch("use_liger_kernel"))
    job.warn_of({"sequence_parallel_size": "ms-swift's sequence parallelism"})


def _open_built_in(job: Reading) -> None:
    """`--deepspeed zero2` names a file that comes with ms-swift."""
    if (stated := job.keys.find("deepspeed")) and (zero := _BUILT_IN.get(str(stated.value))):
        config = {
            **{dtype: {"enabled": "auto"} for dtype in ("bf16", "fp16")},
            **dict.fromkeys((*BATCH_KEYS, "gradient_clipping"), "auto"),
            "zero_optimization": zero | {"overlap_comm": False},
        }
        job.files.replaced.setdefault(stated.value, json.dumps(config, indent=2))


def write(job: Reading, plan: Plan) -> None:
    if plan.changes("training.sequence_length"):
        job.keys.set(plan["training.sequence_length"], "max_length")
    trainer_writing.write_arguments(job, plan, "per_device_train_batch_size")
    trainer_writing.write_checkpointing(job, plan)
    trainer_writing.write_liger(job, plan)


TOOL = Tool(
    name="ms-swift",
    read=read,
    write=write,
    frameworks=("ddp", "deepspeed"),
    recomputations=trainer_core.RECOMPUTATIONS,
    losses=("full", "in-place", "fused"),
)
