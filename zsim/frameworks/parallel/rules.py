"""The layouts that frameworks refuse, and the nearest one that they accept."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from zsim.errors import ScenarioError, counted
from zsim.frameworks.parallel.conventions import Conventions
from zsim.frameworks.pipeline.schedules import V_SHAPED
from zsim.model.architecture import Architecture
from zsim.scenario.parallel import ParallelSection

_FARTHEST = 1024
"""How far from a stated number its replacement is looked for."""


class Numbers(NamedTuple):
    """Those of a scenario that the rules are about."""

    ranks: int
    tensor: int
    context: int
    pipeline: int
    virtual_stages: int
    expert: int
    expert_tensor: int | None
    """None follows `tensor`."""
    accumulation: int
    sequence_length: int


_SECTIONS = {"ranks": "cluster", "accumulation": "training", "sequence_length": "training"}


class Fault(NamedTuple):
    message: str
    mended_by: tuple[str, ...]
    """Fields of `Numbers`, the one to blame first."""


@dataclass(frozen=True)
class Rules:
    conventions: Conventions
    parallel: ParallelSection
    architecture: Architecture | None
    blocks: int

    def enforce(self, numbers: Numbers) -> None:
        if not (fault := next(self.faults(numbers), None)):
            return
        cures = {
            _key(name): value for name in fault.mended_by if (value := self._nearest(numbers, name))
        }
        options = [f"{key}: {value}" for key, value in cures.items()]
        advice = f"; the nearest that works is {', or '.join(options[:2])}" if cures else ""
        others = [other.message for other in self.faults(numbers) if other != fault]
        if others and not cures:
            advice = f"; also, {others[0]}"
        raise ScenarioError(fault.message + advice, next(iter(cures), _key(fault.mended_by[0])))

    def faults(self, n: Numbers) -> Iterator[Fault]:
        yield from self._of_ranks(n)
        if self.architecture:
            yield from self._of_matrices(n, self.architecture)
            yield from self._of_sequences(n, self.architecture)
            yield from self._of_experts(n, self.architecture)
        if n.pipeline > 1:
            yield from self._of_chunks(n)
            yield from self._of_micro_batches(n)

    def _nearest(self, numbers: Numbers, name: str) -> int | None:
        stated = getattr(numbers, name) or numbers.tensor
        values = (stated + sign * away for away in range(1, _FARTHEST) for sign in (-1, 1))
        changed = ((v, numbers._replace(**{name: v})) for v in values if v > 0)
        return next((value for value, other in changed if not any(self.faults(other))), None)

    def _of_ranks(self, n: Numbers) -> Iterator[Fault]:
        expert_tensor = n.expert_tensor or n.tensor
        dense = {"tensor": n.tensor, "context": n.context, "pipeline": n.pipeline}
        experts = {"expert": n.expert, "expert_tensor": expert_tensor, "pipeline": n.pipeline}
        copies = []
        for grid in (dense, experts):
            used = {name: degree for name, degree in grid.items() if degree > 1}
            size = math.prod(used.values())
            copies.append(n.ranks // size)
            if n.ranks % size:
                product = " x ".join(f"{name} {degree}" for name, degree in used.items())
                total = f" = {size}" if len(used) > 1 else ""
                message = f"{product}{total} does not divide the {counted(n.ranks, 'rank')}"
                yield Fault(message, (*used, "ranks"))
        if n.pipeline > 1 and self.conventions.order[-1] != "pipeline" and len(set(copies)) > 1:
            yield Fault(
                "where the pipeline is not last in `order`, experts and the rest need equal data "
                f"parallelism, and they have {copies[1]} and {copies[0]}",
                ("expert", "context") if n.expert > 1 else ("context", "expert_tensor"),
            )

    def _of_matrices(self, n: Numbers, a: Architecture) -> Iterator[Fault]:
        sizes = {"attention heads": a.heads}
        if a.ffn != a.expert_ffn:  # Some blocks have a dense MLP.
            sizes["columns of the MLP"] = a.ffn
        # Megatron can give a rank part of a key-value head, and gather the rest.
        if self.conventions.tensor_style == "megatron" and n.tensor % a.kv_heads == 0:
            sizes["query, key and value columns"] = (a.heads + 2 * a.kv_heads) * a.head_dim
        else:
            sizes["key-value heads"] = a.kv_heads
        for what, size in sizes.items():
            if size % n.tensor:
                yield Fault(f"{n.tensor} ranks cannot split {size:,} {what} evenly", ("tensor",))

    def _of_sequences(self, n: Numbers, a: Architecture) -> Iterator[Fault]:
        length, ulysses = n.sequence_length, self.parallel.context_exchange == "all-to-all"
        is_megatron = self.conventions.tensor_style == "megatron"
        # Two pieces for each rank, one from either end, even out causal attention.
        pieces = n.context if ulysses and not is_megatron else 2 * n.context
        if n.context > 1 and length % pieces:
            message = f"context {n.context} cuts {length:,} tokens into {pieces} unequal pieces"
            yield Fault(message, ("context", "sequence_length"))
        tokens = length // n.context
        if self.parallel.sequence is not False and tokens % n.tensor:
            message = f"sequence parallelism cannot split {tokens:,} tokens over {n.tensor} ranks"
            yield Fault(message, ("sequence_length", "tensor"))
        what, heads = ("key-value", a.kv_heads) if is_megatron else ("attention", a.heads)
        if ulysses and (own := max(1, heads // n.tensor)) % n.context:
            message = f"all-to-all cannot deal a rank's {own} {what} heads over {n.context} ranks"
            yield Fault(message, ("context",))

    def _of_experts(self, n: Numbers, a: Architecture) -> Iterator[Fault]:
        if a.experts == 1:
            if n.expert > 1:
                yield Fault("the model has no experts", ("expert",))
            return
        if a.experts % n.expert:
            yield Fault(f"{n.expert} ranks cannot share {a.experts} experts evenly", ("expert",))
        if a.expert_ffn % (ranks := n.expert_tensor or n.tensor):
            message = f"{ranks} ranks cannot split an expert's {a.expert_ffn:,} columns evenly"
            yield Fault(message, ("expert_tensor",))
        is_megatron = self.conventions.tensor_style == "megatron"
        if is_megatron and n.tensor > 1 and self.parallel.sequence is False:
            message = "experts under tensor parallelism need `sequence: true`"
            yield Fault(message, ("tensor",))

    def _of_chunks(self, n: Numbers) -> Iterator[Fault]:
        schedule, chunks = self.parallel.schedule, n.pipeline * n.virtual_stages
        needed = 2 if schedule in V_SHAPED else 1 if schedule == "gpipe" else n.virtual_stages
        if n.virtual_stages != needed:
            message = f"{schedule} takes {counted(needed, 'chunk')} a rank, not {n.virtual_stages}"
            yield Fault(message, ("virtual_stages",))
        if chunks > self.blocks + 2:
            message = (
                f"{counted(self.blocks, 'block')} and the two ends cannot fill {chunks} chunks"
            )
            interleaved = n.virtual_stages > 1 and schedule not in V_SHAPED
            yield Fault(message, ("virtual_stages", "pipeline") if interleaved else ("pipeline",))

    def _of_micro_batches(self, n: Numbers) -> Iterator[Fault]:
        schedule, batches, cures = self.parallel.schedule, n.accumulation, ("accumulation",)
        is_plain = schedule == "1f1b" and n.virtual_stages == 1
        least = 2 * n.pipeline if schedule == "dualpipe-v" else 1
        if schedule == "1f1b" and self.conventions.one_f_one_b == "megatron":
            size = self.conventions.round_size or n.pipeline
            least = 1 if is_plain else size
            if not is_plain and size < n.pipeline:
                message = f"groups of {size} micro-batches cannot fill {n.pipeline} pipeline ranks"
                yield Fault(message, ("pipeline",))
            if not is_plain and batches > size and 0 < batches % size < n.pipeline:
                yield Fault(
                    f"interleaving takes micro-batches in groups of {size}, and {batches} leaves "
                    f"{batches % size}, too few for {n.pipeline} pipeline ranks",
                    (*cures, "virtual_stages"),
                )
        elif is_plain:
            least = n.pipeline
        elif schedule in ("1f1b", "zero-bubble") and batches % (rounds := rounds_of(n)):
            message = f"{batches} micro-batches do not make {rounds} equal rounds"
            yield Fault(message, cures)
        if batches < least:
            name = "interleaved 1f1b" if schedule == "1f1b" and not is_plain else schedule
            yield Fault(
                f"{name} on {n.pipeline} pipeline ranks needs at least {least} micro-batches, "
                f"not {batches}",
                (*cures, "pipeline"),
            )


def rounds_of(numbers: Numbers) -> int:
    """PyTorch's interleaved schedules make as many as can fill the pipeline."""
    return max(1, numbers.accumulation // numbers.pipeline)


def _key(name: str) -> str:
    return f"{_SECTIONS.get(name, 'parallel')}.{name}"
