"""Where each tensor's gradient and value are during a step, for the audit."""

from dataclasses import dataclass, field

from zsim.errors import rank_list
from zsim.frameworks.layout import Layout
from zsim.hardware.cluster import RankGroup
from zsim.model.tensors import Tensor
from zsim.partition.placement import Replicated
from zsim.program.operations import Collective, Compute, Effect, Free, Timed

ONCE = "each element is updated once in a step"
GRADIENT = "a gradient is synchronized before its update"
NORM = "the global norm and the overflow decision come before any update"
PARAMETER = "an updated value reaches every replica before its next use"

Owners = frozenset[int]
"""Stands for the part of a tensor that these ranks own."""
_NONE: Owners = frozenset()


class Violation(Exception):
    def __init__(self, rule: str, detail: str) -> None:
        self.rule, self.detail = rule, detail


@dataclass
class Progress:
    """One tensor's way through one step."""

    micro_batches: int = 0
    unsent: Owners = _NONE
    summed_over: list[RankGroup] = field(default_factory=list)
    only_on_owners: bool = False
    done: set[Effect] = field(default_factory=set)


class Tracker:
    def __init__(self, layout: Layout) -> None:
        self.layout, self.job = layout, layout.job
        ownership, tensors = layout.ownership, layout.job.model.tensors
        distinct = {
            p: frozenset(p.pieces().rank.tolist() if p.elements else ())
            for p in set(ownership.placements.values())
        }
        self.owners = {t: distinct[ownership[t]] if t in ownership else _NONE for t in tensors}
        self.elsewhere = {
            t: self.owners[t]
            if t in ownership and ownership.ranks > 1 and not isinstance(ownership[t], Replicated)
            else _NONE
            for t in tensors
        }
        """The parts that some rank can only get from another."""
        self.stale = {t: self.elsewhere[t] if layout.shards_parameters else _NONE for t in tensors}
        self.cached: set[Tensor] = set()
        self.couples = {t: group.rule.couples for group in self.job.groups for t in group.tensors}
        self.progress = {t: Progress() for t in self.job.model.trainable}
        self.decided = False

    def follow(self, event: Timed | Free) -> None:
        if isinstance(event, Free):
            self.cached.update(t for t in event.drops if not self.stale[t])
            self.stale |= {t: self.elsewhere[t] for t in event.drops}
        elif event.effect in (Effect.FORWARD, Effect.BACKWARD):
            self._read(event)
        elif event.effect in (Effect.PARAMETER, Effect.CACHED_PARAMETER):
            self._deliver(event)
        elif event.effect is not Effect.NONE:
            for tensor in event.tensors:
                self._advance(event, tensor, self.progress[tensor])

    def end_step(self) -> None:
        for tensor, progress in self.progress.items():
            if Effect.UPDATE not in progress.done:
                raise Violation(ONCE, f"{tensor.name} is never updated")
        self.progress = {t: Progress() for t in self.progress}
        self.decided = False

    def _read(self, event: Timed) -> None:
        for tensor in event.tensors:
            if stale := self.stale[tensor]:
                owners = rank_list(sorted(stale))
                raise Violation(PARAMETER, f"{tensor.name} is read before ranks {owners} send it")
        for tensor in event.gradients if isinstance(event, Compute) else ():
            self.progress[tensor].micro_batches += 1
            self.progress[tensor].unsent = self.owners[tensor]

    def _deliver(self, event: Timed) -> None:
        assert isinstance(event, Collective)
        for tensor in event.tensors:
            if event.effect is Effect.CACHED_PARAMETER:
                self.stale[tensor] = _NONE if tensor in self.cached else self.stale[tensor]
            elif event.group == self.layout.shard_group:
                self.stale[tensor] = _without(self.stale[tensor], event)

    def _advance(self, event: Timed, tensor: Tensor, progress: Progress) -> None:
        effect = event.effect
        if effect in (Effect.PARTIAL_GRADIENT, Effect.GRADIENT):
            assert isinstance(event, Collective)
            self._reduce(event, tensor, progress)
        elif effect in (Effect.MEASURE_OWNED, Effect.MEASURE_WHOLE):
            self._check_gradient(tensor, progress, "measured")
            if effect is Effect.MEASURE_WHOLE and progress.only_on_owners:
                raise Violation(NORM, f"{tensor.name} is measured whole, and only owners have it")
        elif effect in (Effect.PREPARE, Effect.UPDATE):
            self._check_gradient(tensor, progress, "updated")
            self._check_decisions(tensor)
        elif isinstance(event, Collective):
            measured = (
                effect not in (Effect.NORM, Effect.OVERFLOW)
                or Effect.MEASURE_OWNED in progress.done
            )
            if event.group != self.layout.shard_group or not measured:
                return
        if effect is Effect.UPDATE:
            self._update(tensor, progress)
        progress.done.add(effect)

    def _reduce(self, event: Collective, tensor: Tensor, progress: Progress) -> None:
        progress.only_on_owners |= event.op != "all_reduce" and event.group.size > 1
        if event.effect is Effect.PARTIAL_GRADIENT:
            progress.summed_over.append(event.group)
            return
        reach = 1
        for group in sorted([*progress.summed_over, event.group], key=lambda g: (g.stride, g.size)):
            reach = reach * group.size if group.stride == reach or group.size == 1 else 0
        if reach != self.job.cluster.ranks:
            raise Violation(GRADIENT, f"{tensor.name} is not summed over every rank exactly once")
        progress.unsent, progress.summed_over = _without(progress.unsent, event), []

    def _check_gradient(self, tensor: Tensor, progress: Progress, action: str) -> None:
        accumulation = self.job.settings.training.accumulation
        if progress.micro_batches != accumulation:
            count = f"{progress.micro_batches} of {accumulation} micro-batches"
            raise Violation(ONCE, f"{tensor.name} is {action} after {count}")
        if progress.unsent and self.job.cluster.ranks > 1:
            raise Violation(GRADIENT, f"{tensor.name} is {action} before its gradient is summed")

    def _check_decisions(self, updated: Tensor) -> None:
        if self.decided:
            return
        clips, scales = self.job.settings.optimizer.clip_norm, self.job.precision.scales_loss
        needs = [(Effect.NORM, "norm")] * bool(clips) + [
            (Effect.OVERFLOW, "overflow check")
        ] * scales
        alone = self.layout.shard_group.size == 1
        for tensor, progress in self.progress.items():
            for effect, what in needs:
                local = Effect.MEASURE_OWNED if alone else effect
                if not progress.done & {Effect.MEASURE_WHOLE, local}:
                    detail = f"{updated.name} is updated before the {what} covers {tensor.name}"
                    raise Violation(NORM, detail)
        self.decided = True

    def _update(self, tensor: Tensor, progress: Progress) -> None:
        if Effect.UPDATE in progress.done:
            raise Violation(ONCE, f"{tensor.name} is updated twice")
        if self.couples[tensor] and self.layout.ownership.is_split(tensor):
            needed = {Effect.DIRECTION, Effect.ORTHOGONALIZE}
            if self.couples[tensor] == "norm":
                needed = {Effect.TENSOR_NORMS}
            elif tensor.name in self.layout.workers:
                needed.add(Effect.RESULT)
            if not needed <= progress.done:
                raise Violation(GRADIENT, f"{tensor.name} is updated from one rank's part alone")
        self.stale[tensor] = self.elsewhere[tensor]
        self.cached.discard(tensor)


def _without(parts: Owners, carried: Collective) -> Owners:
    if carried.owners is None:
        return _NONE
    return parts if parts.isdisjoint(carried.owners) else parts.difference(carried.owners)
