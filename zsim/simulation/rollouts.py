"""From the `rl` section to the trainer's ranks and batches, and to the engine beside it.

A straggler among the engine's ranks stretches all of generation. An engine with ranks of its own
always holds its budget and the sync's bucket, so the tables of ranks list only the trainer's.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from zsim.gaps import Gap
from zsim.generation.engine import start_engine
from zsim.io.errors import ScenarioError
from zsim.io.schema import parse
from zsim.job.job import Job
from zsim.job.rollout import Rollout
from zsim.mesh import Counts
from zsim.model.transforms.head import Head
from zsim.samples.batches import Batches, Loader, draw_batches
from zsim.samples.budget import budgeted_batches
from zsim.samples.lengths import USUAL_SAMPLES, sample_lengths
from zsim.scenario.remarks import Remarks
from zsim.scenario.rl import RlSection
from zsim.scenario.settings import Settings


class RlBatches(NamedTuple):
    """These are an RL job's micro-batches, which are drawn before its mesh is arranged."""

    trained: Batches
    scored: Batches


def on_trainer_ranks(settings: Settings) -> Settings:
    """Return the settings without the ranks that the engine takes, which are the last ones."""
    rl, cluster = settings.rl, settings.cluster
    if not rl and settings.training.micro_batch_tokens:
        message = "this needs the section `rl`; without it, use data.batching: pack"
        raise ScenarioError(message, "training.micro_batch_tokens")
    if rl and settings.data.lengths:
        raise ScenarioError("rl has its own prompt_lengths and response_lengths", "data.lengths")
    if rl and rl.engine.asynchronous and not rl.engine.ranks:
        message = "the engine needs devices of its own for this: give rl.engine.ranks"
        raise ScenarioError(message, "rl.engine.asynchronous")
    if not rl or not rl.engine.ranks or rl.engine.server:
        return settings
    if rl.engine.ranks >= cluster.ranks:
        message = f"must leave the trainer some of the {cluster.ranks} cluster.ranks"
        raise ScenarioError(message, "rl.engine.ranks")
    whole, ranks = cluster.build(), cluster.ranks - rl.engine.ranks
    stragglers = {str(rank): pace for rank, pace in whole.stragglers.items() if rank < ranks}
    slow = {
        str(n): pace for n, pace in whole.slow_nodes.items() if n * whole.ranks_per_node < ranks
    }
    left = cluster.model_copy(update={"ranks": ranks, "stragglers": stragglers, "slow_nodes": slow})
    return settings.model_copy(update={"cluster": left})


def with_rl_batches(
    settings: Settings, folder: Path, remarks: Remarks
) -> tuple[Settings, RlBatches | None]:
    """Return the settings with the length and the accumulation that `rl` gives, and its batches."""
    if not (rl := settings.rl):
        return settings, None
    training, budget = settings.training, settings.training.micro_batch_tokens
    mini_batch = rl.mini_batch or rl.sequences
    trained = _draw(settings, rl, folder, mini_batch, training.micro_batch, budget)
    scored = trained
    if rl.log_prob_batch or rl.log_prob_tokens:
        size = rl.log_prob_batch or 1
        scored = _draw(settings, rl, folder, rl.sequences, size, rl.log_prob_tokens)
    loader = trained.loader
    derived: dict[str, Any] = {
        "sequence_length": loader.limit,
        "accumulation": loader.accumulation,
        "micro_batch": 1 if budget else loader.micro_batch,
    }
    for key, value in derived.items():
        if training.stated(key) and getattr(training, key) not in (value, rl.length_limit):
            remarks.notes.append(f"training.{key} has no effect: rl's own keys decide it.")
    for key in filter(settings.data.stated, ("samples", "epochs")):
        remarks.notes.append(f"data.{key} has no effect: training.tokens gives an RL run's length.")
    # The tools join sequences only under FlashAttention, or under Megatron's own kernels.
    joins = trained.data.batching == "padding-free" and settings.sharding.framework != "megatron"
    if joins and not training.stated("attention"):
        derived["attention"] = remarks.assumptions["training.attention"] = "flash2"
    if not settings.data.stated("batching"):
        remarks.assumptions["data.batching"] = trained.data.batching
    elif budget and settings.data.batching in ("pad", "pad-full"):
        reason = "a budget of tokens is simulated without padding"
        remarks.gaps.append(Gap(key="data.batching", reason=reason, memory="more"))
    if budget and budget < rl.length_limit:
        remarks.warnings.append(
            f"A sequence may have {rl.length_limit:,} tokens, and training.micro_batch_tokens is "
            f"{budget:,}. verl stops at the first that is too long; zsim gives it a micro-batch."
        )
    derived["steps"] = max(2, training.steps)  # The first generation meets no moments yet.
    changed = settings.model_copy(update={"training": training.model_copy(update=derived)})
    return changed, RlBatches(trained, scored)


def rollout_of(job: Job, stated: Settings, batches: RlBatches) -> Rollout:
    """Return the job's rollout. `stated` has the cluster before the engine took its ranks."""
    rl = stated.rl
    assert rl
    if rl.sync.gather == "adapters" and not any(t.is_adapter for t in job.model.tensors):
        raise ScenarioError("the model has no adapters", "rl.sync.gather")
    head = stated.model.get("head") if isinstance(stated.model, Mapping) else None
    if head and not parse(Head, head, "model.head").keeps_logits:
        raise ScenarioError("a model with this head generates no tokens for rl", "model.head")
    prompts, responses = _lengths(rl, job.folder, rl.sequences)
    cluster = stated.cluster.model_copy(update={"ranks": job.devices}).build()
    precision = job.workload.precision
    engine = start_engine(rl, job.model, precision, cluster, prompts, responses)
    taken = ("tensor", "memory_fraction", "sleep", "max_sequences")
    for key in (key for key in taken if not rl.engine.stated(key)):
        job.remarks.assumptions[f"rl.engine.{key}"] = str(getattr(rl.engine, key)).lower()
    mini_batch = rl.mini_batch or rl.sequences
    trained = scored = _passes(batches.trained, mini_batch) * rl.sequences / mini_batch
    if batches.scored is not batches.trained:
        scored = _passes(batches.scored, rl.sequences)
    return Rollout(rl, engine, batches.scored, scored, trained * rl.epochs)


def _passes(batches: Batches, sequences: int) -> float:
    """Return a rank's micro-batches for a step of so many sequences. A short one is a fraction."""
    loader = batches.loader
    if batches.is_budgeted:
        return loader.accumulation
    return -(-sequences // loader.ranks) / loader.micro_batch


def _lengths(rl: RlSection, folder: Path, count: int) -> tuple[Counts, Counts]:
    """Return the tokens of so many prompts and responses, which do not depend on each other."""
    prompts, responses = (
        sample_lengths(lengths, folder, lengths.max, count, f"rl.{key}")
        for key in ("prompt_lengths", "response_lengths")
        for lengths in [getattr(rl, key)]
    )
    random = np.random.default_rng(1)
    prompts, responses = random.permutation(prompts), random.permutation(responses)
    if most := rl.engine.max_length:  # The engine ends a response there.
        responses = np.minimum(responses, np.maximum(most - prompts, 1))
    return prompts, responses


def _draw(
    settings: Settings, rl: RlSection, folder: Path, sequences: int, size: int, budget: int | None
) -> Batches:
    """Return micro-batches of `size` sequences or of a `budget`, in steps of so many sequences.

    Many steps are drawn. Memory is sized for the limit, which a long run is sure to reach.
    """
    parallel, data = settings.parallel, settings.data
    ranks = settings.cluster.ranks // (parallel.tensor * parallel.context * parallel.pipeline) or 1
    if sequences < ranks:
        message = f"{sequences} sequences do not give each of {ranks} data-parallel ranks one"
        raise ScenarioError(message, "rl.mini_batch" if rl.mini_batch else "rl.prompts")
    parts = parallel.tensor * (2 * parallel.context if parallel.context > 1 else 1)
    multiple = math.lcm(data.pad_multiple, parts)
    limit = rl.length_limit + -rl.length_limit % multiple
    size = min(size, -(-sequences // ranks))
    loader = Loader(ranks, size, -(-sequences // (ranks * size)), limit, multiple, sorts_own=True)
    is_joined = bool(budget) or data.batching in ("padding-free", "pack")
    batching = "padding-free" if is_joined else data.batching
    data = data.model_copy(update={"batching": batching, "drop_last": False, "drop_long": False})
    each = sequences if budget else ranks * size * loader.accumulation
    lengths = np.add(*_lengths(rl, folder, each * -(-USUAL_SAMPLES // each)))
    if budget:
        round_size = parallel.pipeline if (parallel.virtual_stages or 1) > 1 else 1
        return budgeted_batches(lengths.reshape(-1, each), budget, data, loader, round_size)
    others = (size - 1) * (round(lengths.mean()) if is_joined else limit)
    return replace(draw_batches(lengths, data, loader), bound=limit + others)
