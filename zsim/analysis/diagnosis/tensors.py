"""Finds the job's tensors that have the size of a failed allocation."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from enum import IntEnum, auto
from typing import NamedTuple

import numpy as np

from zsim.analysis.diagnosis.log import Message
from zsim.engine.ledger import largest_tensor
from zsim.io.units import MIB
from zsim.job.job import Job
from zsim.job.layout import Layout
from zsim.model.backward import TapeStep
from zsim.model.model import Model
from zsim.model.precision import FP32
from zsim.model.profile import SegmentProfile, profiles_of
from zsim.model.tensors import Segment, Tensor
from zsim.model.workload import Workload
from zsim.program.operations import Allocate, Category, Collective, Operation
from zsim.result.outcome import Outcome
from zsim.training.actions import scored_shapes
from zsim.training.evaluation import evaluation_batches

_MOST_NAMES, _MOST_PARAMETERS = 8, 4
_IN_EVALUATION, _IN_LOG_PROBS = ", in the evaluation", ", in log_probs"


class Kind(IntEnum):
    """These are the kinds of tensor, with those that most often fail first."""

    LOGITS = auto()
    SCORES = auto()
    PARAMETER = auto()
    ACTIVATION = auto()
    BUFFER = auto()


class Candidate(NamedTuple):
    """This is a single tensor that the job allocates."""

    kind: Kind
    name: str
    bytes: int


def tensors_of_size(outcome: Outcome, message: Message) -> list[str]:
    """Return the names of the tensors that could be the message's request, the likeliest first.

    Each kind and pass gets its turn before any gets a second.
    """
    job = outcome.layouts[0].job
    candidates = [
        *_activations(job),
        *_kept_logits(job, message.requested),
        *(each for layout in outcome.layouts for each in _parameters(layout)),
        *_buffers(outcome),
    ]
    matches = {each.name: each for each in candidates if _matches(each.bytes, message)}
    turns, ranked = Counter[tuple[Kind, bool]](), []
    for each in matches.values():
        turns[group := (each.kind, _is_outside_training(each))] += 1
        is_far = 2 * each.bytes < message.requested  # A small tensor has asked for a segment.
        ranked.append(((is_far, turns[group], group), each.name))
    return [name for _, name in sorted(ranked)[:_MOST_NAMES]]


def tokens_of_logits(outcome: Outcome, size: int) -> int | None:
    """Return how many tokens' widest logits take `size`, if a shorter micro-batch has so many."""
    job = outcome.layouts[0].job
    logits = (c for c in _activations(job) if c.kind == Kind.LOGITS)
    most = max((c.bytes for c in logits if not _is_outside_training(c)), default=0)
    return round(job.workload.tokens * size / most) or None if size < most else None


def _is_outside_training(candidate: Candidate) -> bool:
    return candidate.name.endswith((_IN_EVALUATION, _IN_LOG_PROBS))


def _matches(size: int, message: Message) -> bool:
    sizes = size, _segment_for(size)
    return size > 0 and any(abs(each - message.requested) <= message.rounding for each in sizes)


def _segment_for(size: int) -> int:
    """Return what the caching allocator asks the driver for, and prints.

    The sizes are those of `c10/core/AllocatorConfig.h`, with the default `large_segment_size`.
    """
    if size <= MIB:
        return 2 * MIB
    return 20 * MIB if size < 10 * MIB else -(-size // (2 * MIB)) * 2 * MIB


def _activations(job: Job) -> Iterator[Candidate]:
    if not (table := job.chunk_table):
        return
    yield from _values(table.model, table.workload)
    if job.rollout and (job.rollout.section.old_log_probs or job.model.reference):
        sequences, length, _ = scored_shapes(job, job.rollout)[0]
        scoring = table.workload_of("scoring")
        scoring = replace(scoring, micro_batch=sequences, sequence_length=length)
        for each in _values(table.model, scoring):
            yield each._replace(name=each.name + _IN_LOG_PROBS)
    if job.settings.evaluation:
        for each in _values(table.evaluated, table.evaluation):
            yield each._replace(name=each.name + _IN_EVALUATION)


def _values(model: Model, workload: Workload) -> Iterator[Candidate]:
    """Yield what the operators make, in forward and in backward. Equal blocks count once."""
    segments: dict[SegmentProfile, Segment] = {}
    for segment, profile in zip(model.segments, profiles_of(model, workload), strict=True):
        segments.setdefault(profile, segment)
    matrices = [t for t in model.modules[-1].tensors if len(t.shape) == 2]
    vocabulary = (matrices[0].shape[0],) if matrices else None
    for profile, segment in segments.items():
        is_head = segment is model.segments[-1] and not segment.is_block
        scores = {(s.node.module, v.rows, v.width) for s, v in profile.made if _is_scores(s)}
        for step, value in profile.made:
            node, dtype, size = step.node, value.dtype, value.bytes
            place = ".".join(filter(None, (segment.name * segment.is_block, node.module)))
            whose = "" if step.purpose in ("forward", "recompute") else "gradient of the "
            width = value.width if value.shape else 1
            if value.role != "activation":
                yield Candidate(Kind.PARAMETER, f"{dtype} copy of the weight of {place}", size)
            elif is_head and value.shape[-1:] == vocabulary:
                name = f"{whose}logits in {dtype}"
                yield Candidate(Kind.LOGITS, name, size)
                # A loss that shifts the logits, and not the labels, drops each last token.
                yield Candidate(Kind.LOGITS, name, size - size // workload.local_length)
            elif scores & {(node.module, value.rows, width - sinks) for sinks in (0, 1)}:
                yield Candidate(Kind.SCORES, f"{whose}attention scores in {dtype}", size)
            else:
                side = "input" if whose else "output"
                name = f"{whose}{dtype} {side} of {node.name} in {place or segment.name}"
                yield Candidate(Kind.ACTIVATION, name, size)


def _is_scores(step: TapeStep) -> bool:
    return step.purpose == "forward" and step.node.name == "scores"


def _kept_logits(job: Job, size: int) -> Iterator[Candidate]:
    """Yield the logits that Trainer has joined, after the micro-batch that is nearest to `size`."""
    if not (job.evaluation.keeps_logits and (table := job.chunk_table)):
        return
    one = FP32 * profiles_of(table.evaluated, table.evaluation)[-1].logits * job.mesh.size("data")
    if one:
        count = min(max(round(size / one), 1), evaluation_batches(job)[0])
        yield Candidate(Kind.LOGITS, f"logits kept for the metrics{_IN_EVALUATION}", count * one)


def _parameters(layout: Layout) -> Iterator[Candidate]:
    """Yield the parameters and their shards, in 16 and 32 bits. Those of one size share a name."""
    alike: dict[tuple[str, int], Tensor] = {}
    for tensor in layout.job.model.tensors:
        alike.setdefault((re.sub(r"\d+", "", tensor.name), tensor.elements), tensor)
    names: defaultdict[tuple[str, int, bool], list[str]] = defaultdict(list)
    for tensor in alike.values():
        names["", tensor.elements, tensor.trainable].append(tensor.name)
        shards = layout.ownership.stored([tensor]).tolist() if tensor in layout.ownership else []
        for elements in set(shards) - {0, tensor.elements}:
            names["a shard of ", elements, tensor.trainable].append(tensor.name)
    for (part, elements, trains), own in names.items():
        state = ", or its gradient or optimizer state" if trains else ""
        for width in (2, FP32):
            name = f"{part}{' or '.join(own[:_MOST_PARAMETERS])} in {8 * width} bits{state}"
            yield Candidate(Kind.PARAMETER, name, elements * width)


def _buffers(outcome: Outcome) -> Iterator[Candidate]:
    """Yield the framework's buckets, flat states and temporaries, from its program."""
    is_flat = outcome.layouts[0].optimizer_sees != "tensors"
    for each in {id(each.operations): each for each in outcome.run.program}.values():
        when = _IN_EVALUATION if each.phase == "evaluation" else ""
        for operation in each.operations:
            for name, size in _buffers_of(operation, is_flat):
                yield Candidate(Kind.BUFFER, name + when, size)


def _buffers_of(operation: Operation, is_flat: bool) -> Iterator[tuple[str, int]]:
    if isinstance(operation, Collective) and operation.tensors and operation.calls == 1:
        what = f"buffer for the {operation.op.replace('_', '-')} of {operation.tensors[0].name}"
        yield what + " and others" * (len(operation.tensors) > 1), operation.bytes
    elif isinstance(operation, Allocate) and operation.space == "device":
        is_activation = operation.category is Category.ACTIVATION  # Those have better names.
        for size in () if is_activation else set(np.ravel(operation.bytes).tolist()):
            yield operation.name, largest_tensor(operation, -size) or size * is_flat
