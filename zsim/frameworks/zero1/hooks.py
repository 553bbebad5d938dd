"""When ZeroRedundancyOptimizer updates its shards and broadcasts them.

Backward is DDP's: `DdpHooks.gradient_ready` all-reduces each bucket, so every rank has every
gradient. In `update`, each rank steps only the tensors that it owns, and then broadcasts them.
"""

from collections import defaultdict

from zsim.frameworks.ddp import DdpHooks
from zsim.model.tensors import Tensor, elements_of
from zsim.partition.placement import Whole
from zsim.program.operations import Collective
from zsim.training import comm
from zsim.training.hooks import PassContext
from zsim.training.stage import Stage

_EMPTY_BYTES = 4  # A rank with an empty bucket sends one float32.


class ZeroRedundancyHooks(DdpHooks):
    """DDP all-reduces every gradient, and each rank updates and broadcasts the tensors it owns."""

    def update(self) -> None:
        self.stage.optimizer.clip_whole_gradients()
        self.stage.optimizer.step()
        self.out.wait(*self._sync_parameters()[-1:])  # One stream runs them, so the last is enough.
        self.gradients.free()

    def _sync_parameters(self) -> list[Collective]:
        """Start a broadcast for each tensor, frozen ones too, or one for each owner's bucket."""
        stage, sent = self.stage, []
        tensors = {t.name: t for t in stage.model.tensors}
        owned: defaultdict[int, list[Tensor]] = defaultdict(list)
        for name, placement in stage.ownership.placements.items():
            if isinstance(placement, Whole):
                owned[placement.rank].append(tensors[name])
        if not self.options.parameters_as_bucket_view:
            return [
                comm.broadcast(stage, (t,), stage.precision.weight_bytes([t]), owner, t.name)
                for owner, own in sorted(owned.items())
                for t in own
            ]
        for owner in range(stage.ownership.ranks):
            bucket = tuple(t for t in owned.get(owner, ()) if t.trainable)
            size = elements_of(bucket) * stage.precision.parameter_bytes
            sent.append(comm.broadcast(stage, bucket, size if bucket else _EMPTY_BYTES, owner))
        return sent


class OverlappedZeroHooks(DdpHooks):
    """With `overlap_with_ddp`, each bucket is updated and broadcast as its all-reduce ends."""

    def __init__(self, stage: Stage) -> None:
        super().__init__(stage)
        self.rebuilds_buckets = False
        skipped = 3 if self.options.static_graph else 2
        stage.job.remarks.notes.append(
            f"With overlap_with_ddp PyTorch makes no update in its first {skipped} steps; "
            "the simulation starts after them."
        )

    def after_pass(self, ctx: PassContext) -> None:
        """Wait for nothing: the update follows each bucket's all-reduce, not the last one's."""

    def update(self) -> None:
        stage, sent = self.stage, []
        for bucket in stage.buckets:
            self.out.wait(self.reductions[bucket])
            stage.optimizer.step(bucket)
            sizes = stage.ownership.owned(bucket) * stage.precision.parameter_bytes
            for owner, own in stage.ownership.by_owner(bucket).items():
                sent.append(comm.broadcast(stage, own, sizes[owner], owner))
        self.out.wait(*sent[-1:])
        self.gradients.free()
