"""The layouts that frameworks refuse, and the nearest one that they accept."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from zsim.io.errors import ScenarioError, counted
from zsim.mesh import ParallelDims
from zsim.model.model import Architecture
from zsim.parallel.conventions import Conventions
from zsim.parallel.schedules import V_SHAPED
from zsim.scenario.parallel import ParallelSection

_FARTHEST = 1024
"""A replacement is looked for up to this far from a stated number."""


_SECTIONS = {"ranks": "cluster", "accumulation": "training", "sequence_length": "training"}


class BrokenRule(NamedTuple):
    """A violation is one reason why a framework would refuse a layout."""

    message: str
    fixed_by: tuple[str, ...]
    """Changing one of these fields of `Rules` or its `dims` may fix it. The first is to blame."""


@dataclass(frozen=True)
class Rules:
    """This holds one layout against its framework's rules."""

    conventions: Conventions
    parallel: ParallelSection
    architecture: Architecture | None
    blocks: int
    dims: ParallelDims
    ranks: int
    accumulation: int
    sequence_length: int

    def enforce(self) -> None:
        """Raise the first violation as a `ScenarioError`, with the nearest values that work."""
        if not (first := next(self.violations(), None)):
            return
        fixes = {_key(name): value for name in first.fixed_by if (value := self._nearest(name))}
        options = [f"{key}: {value}" for key, value in fixes.items()]
        advice = f"; the nearest that works is {', or '.join(options[:2])}" if fixes else ""
        others = [other.message for other in self.violations() if other != first]
        if others and not fixes:
            advice = f"; also, {others[0]}"
        raise ScenarioError(first.message + advice, next(iter(fixes), _key(first.fixed_by[0])))

    def violations(self) -> Iterator[BrokenRule]:
        """Yield every rule that the layout breaks."""
        yield from self._check_ranks(self.dims)
        if self.architecture:
            yield from self._check_matrices(self.dims, self.architecture)
            yield from self._check_sequences(self.dims, self.architecture)
            yield from self._check_experts(self.dims, self.architecture)
            yield from self._check_mixers(self.dims, self.architecture)
        if self.dims.pipeline > 1:
            yield from self._check_chunks(self.dims)
            yield from self._check_micro_batches(self.dims)

    def _nearest(self, name: str) -> int | None:
        stated = getattr(self if name in _SECTIONS else self.dims, name)
        values = (stated + sign * away for away in range(1, _FARTHEST) for sign in (-1, 1))
        works = (v for v in values if v > 0 and not any(self._with({name: v}).violations()))
        return next(works, None)

    def _with(self, change: dict[str, Any]) -> "Rules":
        if change.keys() <= _SECTIONS.keys():
            return replace(self, **change)
        if "tensor" in change and not self.parallel.expert_tensor:  # Unstated, it follows.
            change["expert_tensor"] = change["tensor"]
        return replace(self, dims=self.dims._replace(**change))

    def _check_ranks(self, dims: ParallelDims) -> Iterator[BrokenRule]:
        dense = {"tensor": dims.tensor, "context": dims.context, "pipeline": dims.pipeline}
        experts = {
            "expert": dims.expert,
            "expert_tensor": dims.expert_tensor,
            "pipeline": dims.pipeline,
        }
        copies = []
        for grid in (dense, experts):
            used = {name: degree for name, degree in grid.items() if degree > 1}
            size = math.prod(used.values())
            copies.append(self.ranks // size)
            if self.ranks % size:
                product = " x ".join(f"{name} {degree}" for name, degree in used.items())
                total = f" = {size}" if len(used) > 1 else ""
                message = f"{product}{total} does not divide the {counted(self.ranks, 'rank')}"
                yield BrokenRule(message, (*used, "ranks"))
        if dims.pipeline > 1 and self.conventions.order[-1] != "pipeline" and len(set(copies)) > 1:
            yield BrokenRule(
                "where the pipeline is not last in `order`, experts and the rest need equal data "
                f"parallelism, and they have {copies[1]} and {copies[0]}",
                ("expert", "context") if dims.expert > 1 else ("context", "expert_tensor"),
            )

    def _check_matrices(self, dims: ParallelDims, a: Architecture) -> Iterator[BrokenRule]:
        sizes = {"attention heads": a.heads}
        if a.ffn != a.expert_ffn:  # Some blocks have a dense MLP.
            sizes["columns of the MLP"] = a.ffn
        if self.conventions.layer_style.splits_kv_heads and dims.tensor % a.kv_heads == 0:
            sizes["query, key and value columns"] = (a.heads + 2 * a.kv_heads) * a.head_dim
        else:
            sizes["key-value heads"] = a.kv_heads
        for what, size in sizes.items():
            if size % dims.tensor:
                yield BrokenRule(
                    f"{dims.tensor} ranks cannot split {size:,} {what} evenly", ("tensor",)
                )

    def _check_sequences(self, dims: ParallelDims, a: Architecture) -> Iterator[BrokenRule]:
        length, ulysses = self.sequence_length, self.parallel.context_exchange == "all-to-all"
        style = self.conventions.layer_style
        # Two pieces for each rank, one from either end, even out causal attention.
        pieces = dims.context if ulysses and not style.balances_all_to_all else 2 * dims.context
        if dims.context > 1 and length % pieces:
            message = f"context {dims.context} cuts {length:,} tokens into {pieces} unequal pieces"
            yield BrokenRule(message, ("context", "sequence_length"))
        tokens = length // dims.context
        if self.parallel.sequence is not False and tokens % dims.tensor:
            message = (
                f"sequence parallelism cannot split {tokens:,} tokens over {dims.tensor} ranks"
            )
            yield BrokenRule(message, ("sequence_length", "tensor"))
        what, heads = (
            ("attention", a.heads) if style.repeats_kv_heads else ("key-value", a.kv_heads)
        )
        if ulysses and (own := max(1, heads // dims.tensor)) % dims.context:
            message = (
                f"all-to-all cannot split a rank's {own} {what} heads over {dims.context} ranks"
            )
            yield BrokenRule(message, ("context",))

    def _check_mixers(self, dims: ParallelDims, a: Architecture) -> Iterator[BrokenRule]:
        """Tensor and context ranks both take a share of a recurrence's heads."""
        ranks, groups = dims.tensor * dims.context, a.mixer_groups
        axes = ("context", "tensor") if dims.context > 1 else ("tensor",)
        for what, heads in a.mixer_heads:
            if heads % ranks:
                message = f"{ranks} tensor and context ranks cannot split {what} evenly: {heads}"
                yield BrokenRule(message, axes)
        if groups and (groups % dims.tensor or (groups % ranks and ranks % groups)):
            yield BrokenRule(f"{ranks} ranks cannot share Mamba's {groups} groups evenly", axes)

    def _check_experts(self, dims: ParallelDims, a: Architecture) -> Iterator[BrokenRule]:
        if a.experts == 1:
            if dims.expert > 1:
                yield BrokenRule("the model has no experts", ("expert",))
            return
        if a.experts % dims.expert:
            yield BrokenRule(
                f"{dims.expert} ranks cannot share {a.experts} experts evenly", ("expert",)
            )
        if a.expert_ffn % (ranks := dims.expert_tensor):
            message = f"{ranks} ranks cannot split an expert's {a.expert_ffn:,} columns evenly"
            yield BrokenRule(message, ("expert_tensor",))
        needs_sequence = self.conventions.layer_style.experts_need_sequence_parallel
        if needs_sequence and dims.tensor > 1 and self.parallel.sequence is False:
            message = "experts under tensor parallelism need `sequence: true`"
            yield BrokenRule(message, ("tensor",))

    def _check_chunks(self, dims: ParallelDims) -> Iterator[BrokenRule]:
        schedule, chunks = self.parallel.schedule, dims.pipeline * dims.virtual_stages
        needed = 2 if schedule in V_SHAPED else 1 if schedule == "gpipe" else dims.virtual_stages
        if dims.virtual_stages != needed:
            message = (
                f"{schedule} takes {counted(needed, 'chunk')} a rank, not {dims.virtual_stages}"
            )
            yield BrokenRule(message, ("virtual_stages",))
        if chunks > self.blocks + 2:
            message = (
                f"{counted(self.blocks, 'block')} and the two ends cannot fill {chunks} chunks"
            )
            interleaved = dims.virtual_stages > 1 and schedule not in V_SHAPED
            yield BrokenRule(
                message, ("virtual_stages", "pipeline") if interleaved else ("pipeline",)
            )

    def _check_micro_batches(self, dims: ParallelDims) -> Iterator[BrokenRule]:
        schedule, batches, fixes = self.parallel.schedule, self.accumulation, ("accumulation",)
        is_plain = schedule == "1f1b" and dims.virtual_stages == 1
        least = 2 * dims.pipeline if schedule == "dualpipe-v" else 1
        if schedule == "1f1b" and self.conventions.one_f_one_b == "megatron":
            size = self.conventions.round_size or dims.pipeline
            least = 1 if is_plain else size
            if not is_plain and size < dims.pipeline:
                message = (
                    f"groups of {size} micro-batches cannot fill {dims.pipeline} pipeline ranks"
                )
                yield BrokenRule(message, ("pipeline",))
            if not is_plain and batches > size and 0 < batches % size < dims.pipeline:
                yield BrokenRule(
                    f"interleaving takes micro-batches in groups of {size}, and {batches} leaves "
                    f"{batches % size}, too few for {dims.pipeline} pipeline ranks",
                    (*fixes, "virtual_stages"),
                )
        elif is_plain:
            least = dims.pipeline
        elif schedule in ("1f1b", "zero-bubble") and batches % (
            rounds := rounds_of(batches, dims.pipeline)
        ):
            message = f"{batches} micro-batches do not make {rounds} equal rounds"
            yield BrokenRule(message, fixes)
        if batches < least:
            name = "interleaved 1f1b" if schedule == "1f1b" and not is_plain else schedule
            yield BrokenRule(
                f"{name} on {dims.pipeline} pipeline ranks needs at least {least} micro-batches, "
                f"not {batches}",
                (*fixes, "pipeline"),
            )


def rounds_of(micro_batches: int, pipeline_ranks: int) -> int:
    """Return the rounds of PyTorch's interleaved schedules: as many as can fill the pipeline."""
    return max(1, micro_batches // pipeline_ranks)


def _key(name: str) -> str:
    return f"{_SECTIONS.get(name, 'parallel')}.{name}"
