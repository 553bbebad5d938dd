"""The audit's tracker follows where each of a stage's gradients and parameters is in a step."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from zsim.io.errors import rank_list
from zsim.mesh import Counts, Mesh, RankGroup
from zsim.model.tensors import Tensor
from zsim.partition.placement import Replicated
from zsim.program.operations import Collective, Compute, Effect, Free, Label, Timed
from zsim.training.muon_lamb import joining_group
from zsim.verification.order import Event
from zsim.verification.ranks import Layouts, layer_group

ONCE = "each element is updated once in a step"
GRADIENT = "a gradient is synchronized before its update"
NORM = "the global norm and the overflow decision come before any update"
PARAMETER = "an updated value reaches every replica before its next use"

Groups = tuple[RankGroup, ...]
Owners = frozenset[int]
"""A set of owners stands for the part of a tensor that these ranks of its shard group own."""
_NONE: Owners = frozenset()
_COPIES = {"tensor": "over the tensor group", "pipeline": "with its tied copy"}


class Violation(Exception):
    """The program breaks one of the audit's rules."""

    def __init__(self, rule: str, detail: str) -> None:
        self.rule, self.detail = rule, detail


@dataclass
class _TensorProgress:
    """This is how far one tensor has come in one step."""

    micro_batches: int = 0
    unsent: Owners = _NONE
    local_lacks: frozenset[str] = frozenset()
    settled_lacks: frozenset[str] = frozenset()
    """The local and the settled gradient's copies have yet to be summed along these axes."""
    only_on_owners: bool = False
    done: set[Effect] = field(default_factory=set)
    groups_of: defaultdict[Effect, Groups] = field(default_factory=lambda: defaultdict(tuple))
    """Its collectives so far ran over these groups."""


class DataflowTracker:
    """A tracker checks the order of one stage's events, tensor by tensor."""

    def __init__(self, layouts: Layouts, tied_alike: bool) -> None:
        """Start to track. `tied_alike` says that a tied embedding's copies have equal owners."""
        self.job, self.tied_alike = layouts[0].job, tied_alike
        self.layout_of = {t: layout for layout in layouts for t in layout.job.model.tensors}
        self.owners, self.remote = (dict.fromkeys(self.layout_of, _NONE) for _ in range(2))
        """These are each tensor's parts, and those that some rank must get from another."""
        for layout in layouts:
            ownership = layout.ownership
            distinct = {
                p: frozenset(p.pieces().rank.tolist() if p.elements else ())
                for p in set(ownership.placements.values())
            }
            for tensor in (t for t in layout.job.model.tensors if t in ownership):
                self.owners[tensor] = distinct[ownership[tensor]]
                if ownership.ranks > 1 and not isinstance(ownership[tensor], Replicated):
                    self.remote[tensor] = self.owners[tensor]
        self.stale = self.remote.copy() if layouts[0].shards_parameters else {}
        self.cached: set[Tensor] = set()
        self.group_of = {t: g for x in layouts for g in x.job.groups for t in g.tensors}
        self.copies = {t: _axes_with_copies(t, layouts) for t in self.layout_of if t.trainable}
        self.progress = {t: _TensorProgress() for t in self.copies}
        self.decided, self.reads = False, True

    def follow(self, event: Event) -> None:
        """Record an event, and raise a `Violation` if it breaks a rule."""
        if isinstance(event, Label):
            self.reads = event.kind != "W"
        elif isinstance(event, Free):
            self.cached.update(t for t in event.drops if not self.stale.get(t))
            self.stale |= {t: self.remote[t] for t in event.drops}
        elif not isinstance(event, Timed) or event.effect is Effect.NONE:
            return
        elif event.effect in (Effect.FORWARD, Effect.BACKWARD):
            self._read(event)
        elif event.effect in (Effect.PARAMETER, Effect.CACHED_PARAMETER):
            self._deliver(event)
        else:
            for tensor in event.tensors:
                self._advance(event, tensor, self.progress[tensor])

    def end_step(self) -> None:
        """Raise a `Violation` if a tensor was not updated, and start the next step."""
        for tensor, progress in self.progress.items():
            if Effect.UPDATE not in progress.done:
                raise Violation(ONCE, f"{tensor.name} is never updated")
        self.progress = {t: _TensorProgress() for t in self.progress}
        self.decided = False

    def _read(self, event: Timed) -> None:
        if self.reads and (tensor := next(filter(self.stale.get, event.tensors), None)):
            owners = rank_list(sorted(self.stale[tensor]))
            raise Violation(PARAMETER, f"{tensor.name} is read before ranks {owners} send it")
        for tensor in event.gradients if isinstance(event, Compute) else ():
            progress = self.progress[tensor]
            progress.micro_batches += 1
            progress.unsent, progress.local_lacks = self.owners[tensor], self.copies[tensor]

    def _deliver(self, event: Timed) -> None:
        assert isinstance(event, Collective)
        for tensor in filter(self.stale.get, event.tensors):
            if event.effect is Effect.CACHED_PARAMETER:
                self.stale[tensor] = _NONE if tensor in self.cached else self.stale[tensor]
            elif event.group == self.layout_of[tensor].shard_group:
                self.stale[tensor] = _without(self.stale[tensor], event)

    def _advance(self, event: Timed, tensor: Tensor, progress: _TensorProgress) -> None:
        effect = event.effect
        if isinstance(event, Collective):
            if effect in (Effect.PARTIAL_GRADIENT, Effect.GRADIENT):
                self._reduce(event, tensor, progress)
            elif effect in (Effect.COPIES, Effect.LOCAL_COPIES):
                self._sum_copies(event, tensor, progress)
            elif progress.done:  # Otherwise it comes before there is anything to send.
                progress.groups_of[effect] += (event.group,)
            return
        if effect in (Effect.MEASURE_OWNED, Effect.MEASURE_WHOLE):
            self._check_gradient(tensor, progress, "measured")
            if effect is Effect.MEASURE_WHOLE and progress.only_on_owners:
                raise Violation(NORM, f"{tensor.name} is measured whole, and only owners have it")
        elif effect in (Effect.PREPARE, Effect.UPDATE):
            self._check_gradient(tensor, progress, "updated")
            self._check_decisions(tensor)
        if effect is Effect.UPDATE:
            self._update(tensor, progress)
        progress.done.add(effect)

    def _reduce(self, event: Collective, tensor: Tensor, progress: _TensorProgress) -> None:
        progress.only_on_owners |= event.op != "all_reduce" and event.group.size > 1
        progress.groups_of[Effect.GRADIENT] += (event.group,)
        if event.effect is Effect.PARTIAL_GRADIENT:
            return
        mesh, groups = self.job.mesh, progress.groups_of.pop(Effect.GRADIENT)
        holders = mesh.group("expert_data") if tensor.is_expert else mesh.group("data", "context")
        if not _sums_exactly(mesh, self.job.pipeline_rank, groups, holders):
            ranks = "every rank with the same piece" if self.job.splits_model else "every rank"
            raise Violation(GRADIENT, f"{tensor.name} is not summed over {ranks} exactly once")
        progress.unsent = _without(progress.unsent, event)
        progress.settled_lacks |= progress.local_lacks

    def _sum_copies(self, event: Collective, tensor: Tensor, progress: _TensorProgress) -> None:
        axis, is_local = event.group.axis, event.effect is Effect.LOCAL_COPIES
        if axis not in (progress.local_lacks if is_local else progress.settled_lacks):
            raise Violation(GRADIENT, f"{tensor.name} is summed along the {axis} axis out of turn")
        if is_local:
            progress.local_lacks -= {axis}
        elif axis == "pipeline" and progress.only_on_owners and not self.tied_alike:
            detail = f"{tensor.name} is summed with its tied copy, which other ranks own"
            raise Violation(GRADIENT, detail)
        else:
            progress.settled_lacks -= {axis}

    def _check_gradient(self, tensor: Tensor, progress: _TensorProgress, action: str) -> None:
        accumulation = self.job.pipeline.micro_batches
        if progress.micro_batches != accumulation:
            count = f"{progress.micro_batches} of {accumulation} micro-batches"
            raise Violation(ONCE, f"{tensor.name} is {action} after {count}")
        early = f"{tensor.name} is {action} before its gradient is summed"
        if progress.unsent and self.job.cluster.ranks > 1:
            raise Violation(GRADIENT, early)
        if progress.settled_lacks:
            raise Violation(GRADIENT, f"{early} {_COPIES[min(progress.settled_lacks)]}")

    def _check_decisions(self, updated: Tensor) -> None:
        if self.decided:
            return
        needs = {Effect.NORM: "norm"} if self.job.settings.optimizer.clip_norm else {}
        if self.job.precision.scales_loss:
            needs[Effect.OVERFLOW] = "overflow check"
        for tensor, progress in self.progress.items():
            for effect, what in needs.items():
                least, most = self._times_measured(tensor, progress, effect)
                if not least:
                    detail = f"{updated.name} is updated before the {what} covers {tensor.name}"
                    raise Violation(NORM, detail)
                if most > 1 and effect is Effect.NORM:
                    raise Violation(NORM, f"the norm counts {tensor.name} {most} times")
        self.decided = True

    def _times_measured(
        self, tensor: Tensor, progress: _TensorProgress, by: Effect
    ) -> tuple[int, int]:
        mesh = self.job.mesh
        parts: Groups = mesh.group("pipeline"), layer_group(tensor, mesh)
        if Effect.MEASURE_OWNED in progress.done:
            parts += (self.layout_of[tensor].shard_group,)
        elif Effect.MEASURE_WHOLE not in progress.done:
            return 0, 0
        return _times_counted(mesh, self.job.pipeline_rank, progress.groups_of[by], parts)

    def _update(self, tensor: Tensor, progress: _TensorProgress) -> None:
        if Effect.UPDATE in progress.done:
            raise Violation(ONCE, f"{tensor.name} is updated twice")
        if self.group_of[tensor].rule.couples and not self._is_assembled(tensor, progress):
            raise Violation(GRADIENT, f"{tensor.name} is updated from one rank's part alone")
        self.stale[tensor] = self.remote[tensor]
        self.cached.discard(tensor)

    def _is_assembled(self, tensor: Tensor, progress: _TensorProgress) -> bool:
        layout, group, groups_of = self.layout_of[tensor], self.group_of[tensor], progress.groups_of
        joining = joining_group(layout, group, tensor)
        shard = (layout.shard_group,) if layout.ownership.is_split(tensor) else ()
        others = (joining,) if joining.size > 1 else ()
        if group.rule.couples == "norm":
            return groups_of[Effect.TENSOR_NORMS] == shard + others
        returned = shard if tensor.name in layout.workers else ()
        found = groups_of[Effect.DIRECTION], groups_of[Effect.PIECES], groups_of[Effect.RESULT]
        is_orthogonal = Effect.ORTHOGONALIZE in progress.done or not shard + others
        return is_orthogonal and found == (shard, others, returned)


def _axes_with_copies(tensor: Tensor, layouts: Layouts) -> frozenset[str]:
    has = {"tensor": tensor.partial_gradient, "pipeline": tensor in layouts[0].job.tied}
    return frozenset(axis for axis, has_copies in has.items() if has_copies)


def _without(parts: Owners, carried: Collective) -> Owners:
    if carried.owners is None:
        return _NONE
    return parts if parts.isdisjoint(carried.owners) else parts.difference(carried.owners)


@lru_cache(maxsize=256)
def _sums_exactly(mesh: Mesh, stage: int, groups: Groups, wanted: RankGroup) -> bool:
    """Return whether sums over `groups` in turn add up each member of `wanted` once."""
    members = wanted.members(int(mesh.ranks_of(stage)[0]))
    return np.array_equal(np.sort(_summed_ranks(mesh, stage, groups)), members)


@lru_cache(maxsize=256)
def _times_counted(mesh: Mesh, stage: int, groups: Groups, parts: Groups) -> tuple[int, int]:
    """Return how often these sums count a combination of positions in `parts`, least and most."""
    terms = _summed_ranks(mesh, stage, groups)
    sizes = [part.size for part in parts]
    numbers = np.ravel_multi_index([part.position_of(terms) for part in parts], sizes)
    counts = np.bincount(numbers, minlength=np.prod(sizes))
    return int(counts.min()), int(counts.max())


def _summed_ranks(mesh: Mesh, stage: int, groups: Groups) -> Counts:
    """Return the ranks, with repeats, that these sums bring to the stage's first rank."""
    terms = mesh.ranks_of(stage)[:1]
    for group in reversed(groups):
        terms = group.tiles(mesh.ranks)[group.tile_of(terms)].ravel()
    return terms
