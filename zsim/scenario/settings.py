"""The scenario file's schema."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator, Field, PlainValidator

from zsim.gaps import Gap
from zsim.io.errors import ScenarioError
from zsim.io.schema import (
    ONE_OR_MORE,
    Bytes,
    Count,
    Index,
    Large,
    Positive,
    Seconds,
    Section,
    choose,
    one_of,
    readable_up_to,
)
from zsim.io.units import parse_count, parse_number, parse_seconds
from zsim.model.precision import Dtype, Precision
from zsim.model.workload import Inputs
from zsim.partition.choice import Partition
from zsim.scenario.cluster import ClusterSection
from zsim.scenario.data import DataSection, EvaluationSection
from zsim.scenario.optimizer import OptimizerSection
from zsim.scenario.parallel import ParallelSection
from zsim.scenario.rl import RlSection

_Duration = Annotated[Seconds, Field(gt=0)]
_STARTS = ("meta", "every-rank", "one-rank", "every-device")
_RESUMES = ("none", "host", "device", "in-place")
_EXPORTS = ("none", "gather", "every-device", "offline")
VERSION = 1
_ATTENTION = ("flash", "flash1", "flash2", "flash3", "cudnn", "unfused")
_LOSSES = ("full", "smoothed", "log-probs", "in-place", "chunked", "fused", "tiled")
_OTHER_PARALLELISM = ("tensor_parallel", "pipeline_parallel", "context_parallel", "expert_parallel")


def _recompute(value: object) -> str | float:
    if isinstance(value, bool):
        return "full" if value else "none"
    if isinstance(value, str) and value[:1].isalpha():
        return choose(value, ("none", "attention", "selective", "full"), "recomputation")
    if not 0 <= (fraction := parse_number(value)) <= 1:
        raise ValueError(f"a fraction of the blocks is between 0 and 1, not {value}")
    return fraction


class Steps(NamedTuple):
    """This is a length of time in optimizer steps, whose seconds only a simulation can give."""

    steps: int


def _interval(value: object) -> float | Steps:
    counted = re.fullmatch(r"(.*?)\s*steps?", str(value), re.IGNORECASE)
    try:
        number = parse_count(counted[1]) if counted else parse_seconds(value)
    except ValueError as error:
        raise ValueError(f"{error}; an interval is like '30 min' or '500 steps'") from None
    if number <= 0:
        raise ValueError(f"must be greater than 0, not {value!r}")
    return Steps(int(number)) if counted else number


_Interval = Annotated[float | Steps, PlainValidator(_interval, json_schema_input_type=Seconds)]


class TrainingSection(Section):
    """This section describes the work of a step."""

    steps: Count = 3
    """Optimizer steps; the last is the steady step. Past ten, repeats are left out."""
    sequence_length: Count | None = None
    """Tokens per sequence, and where samples are cut; the default is 2048, or the model's limit."""
    micro_batch: Count = 1
    """Sequences per rank in one forward and backward."""
    micro_batch_tokens: Count | None = None
    """Under `rl`, a budget of tokens in place of that, before any split over context ranks."""
    inputs: Inputs = Inputs()
    """What the model takes besides text."""
    accumulation: Count = 1
    """Micro-batches per optimizer step."""
    tokens: Large | None = None
    """Tokens in the whole run, such as `15T`, which gives its days and GPU-hours."""
    precision: Precision | None = None
    """A preset's name or the dtypes; the default is the framework's usual one."""
    recompute: Annotated[str | float, BeforeValidator(_recompute)] = "none"
    """`none`, `attention`, `selective`, `full`, or the fraction of blocks to recompute."""
    attention: Annotated[str, one_of("attention", *_ATTENTION)] = "flash"
    """The device's usual `flash` kernel, `flash1` to `flash3`, `cudnn`, or `unfused` scores."""
    kernels: Annotated[str, one_of("kind of kernels", "eager", "hub", "fused")] | None = None
    """Norms, rotary positions and activations: `eager`, `fused`, or `hub` for the first two."""
    eager_kernels: Annotated[
        tuple[Annotated[str, one_of("kernel", "norm", "rotary", "activation")], ...], ONE_OR_MORE
    ] = ()
    """Which of `norm`, `rotary` and `activation` stay eager under `kernels: fused`."""
    recurrence: Annotated[str, one_of("kind of kernels", "eager", "fused")] | None = None
    """A hybrid's DeltaNet or Mamba layers: `eager` or `fused`. The default follows `kernels`."""
    loss: Annotated[str, one_of("loss", *_LOSSES)] | None = None
    """`full`, `smoothed`, `log-probs`, `in-place`, `chunked`; with the head, `fused` or `tiled`."""
    matmul_dtype: Annotated[str, one_of("dtype of products", "fp8")] | None = None
    """`fp8`: Transformer Engine's GEMMs under `megatron`, and torchao's elsewhere."""
    document_length: Count | None = None
    """The length of packed documents that attend only to themselves."""
    expert_imbalance: Annotated[Positive, Field(ge=1, le=1000)] = 1.0
    """Tokens on the busiest expert rank over the mean."""
    compile: bool = False
    """Whether torch.compile fuses the elementwise work."""
    compile_loss: bool | None = None
    """Whether it fuses the loss, sparing the fp32 logits; on under `compile` or `chunked`."""
    activation_memory: Bytes | None = None
    """Replaces the estimate with one allocation per micro-batch. Sweeps scale it by tokens."""
    buffer_memory: Bytes = 0
    """The model's buffers, such as tables of rotary positions, which every rank holds whole."""


class ShardingSection(Section):
    """This section chooses the framework, and what it shards."""

    framework: str = "generic"
    """`generic`, `ddp`, `torch-zero`, `fsdp`, `fsdp1`, `deepspeed` or `megatron`."""
    stage: Annotated[Index, Field(le=3)] | None = None
    """What is sharded: 0 nothing, 1 optimizer state, 2 gradients too, 3 parameters too."""
    partition: Partition = Partition()
    """A strategy's name, or a mapping with its settings."""
    shard_group: Count | None = None
    """Ranks along data and context that share one copy of the sharded state; the default is all."""
    options: Any = Field(default_factory=dict)
    """The framework's own settings, under its own names."""

    @classmethod
    def expand(cls, value: Any) -> Any:
        for key in value if isinstance(value, Mapping) else ():
            if str(key).startswith(_OTHER_PARALLELISM) or key in ("tp", "pp", "cp", "ep"):
                raise ScenarioError("degrees belong in the section `parallel`", key)
        return {"framework": value} if isinstance(value, str) else value


class CheckpointSection(Section):
    """This section says how the job starts, saves, resumes and exports."""

    mode: str | None = None
    """`consolidated`, `sharded`, `async` or a Megatron format; the default is the framework's."""
    target_rank: Index = 0
    """The rank that collects a consolidated save or an export."""
    callers: Annotated[tuple[Index, ...], Field(min_length=1)] | None = None
    """The ranks that call save; the default is all."""
    only_target: bool = False
    """The target writes its own optimizer's state, and no other rank's."""
    weights_only: bool = False
    """A save is `gather_on_save`'s alone, as with `save_only_model`, and cannot resume."""
    exclude_frozen_parameters: bool = False
    """Save only what is trained, as Hugging Face's Trainer does with adapters."""
    staging: Annotated[str, one_of("kind of memory", "pageable", "pinned")] | None = None
    """An `async` save's memory: new `pageable` (PyTorch's default), or `pinned` (Megatron's)."""
    timeout: _Duration = 600
    """How long a collective may wait. PyTorch gives NCCL ten minutes."""
    start: Annotated[str, one_of("start-up", *_STARTS)] = "meta"
    """Who first holds the whole model: `every-rank`, `one-rank`, `every-device`; `meta` is none."""
    start_dtype: Dtype | None = None
    """The dtype of that first copy; the default is the one in which parameters are stored."""
    save_in_turns: bool | None = None
    """A full state dict's weights are freed before its state is gathered. Off under `fsdp1`."""
    gather_on_save: bool = False
    """Each save first gathers and writes the full weights, as Hugging Face's Trainer does."""
    resume: Annotated[str, one_of("way to resume", *_RESUMES)] = "none"
    """Load it through the `host` (the default with `tokens`), to the `device`, or `in-place`."""
    export: Annotated[str, one_of("way to export", *_EXPORTS)] = "none"
    """Write full weights: `gather` them on a host or `every-device`, or merge files `offline`."""
    interval: _Interval | None = None
    """Training between saves, such as `30 min` or `500 steps`; the default is the best interval."""
    stall: _Duration | None = None
    """A measured stall per save, in place of the simulated one, for the interval."""
    restart_time: Seconds = 300
    """The time from a failure until the new job starts to load its checkpoint."""
    time_between_failures: _Duration | None = None
    """The whole job's mean time between failures; the default is 50,000 hours / ranks."""


class Settings(Section):
    """These are all the sections of a scenario file."""

    version: Annotated[Count, readable_up_to(VERSION)] = VERSION
    """The format's version."""
    model: Any
    """A preset, a path, the keys of a config.json, sizes, an inventory or a count."""
    cluster: ClusterSection
    """The machines."""
    parallel: ParallelSection = ParallelSection()
    """Tensor, context, pipeline and expert parallelism. Data parallelism takes the ranks left."""
    training: TrainingSection = TrainingSection()
    """The work of one step."""
    data: DataSection = DataSection()
    """The samples."""
    evaluation: EvaluationSection | None = None
    """An evaluation after the last step; the default is none."""
    rl: RlSection | None = None
    """Generation and its updates, as in GRPO; the default is supervised training."""
    optimizer: OptimizerSection = OptimizerSection()
    """The update."""
    sharding: ShardingSection = ShardingSection()
    """The framework and its settings."""
    checkpoint: CheckpointSection = CheckpointSection()
    """The save after the last step."""
    gaps: tuple[Gap, ...] = ()
    """What a job file left in doubt. Settle one by editing the scenario, and then delete it."""
    ignore: Annotated[tuple[str, ...], ONE_OR_MORE] = ()
    """The keys of gaps that you know to be harmless."""
