"""A stage's forward and backward passes carry activations, and make gradients."""

from collections import defaultdict, deque

import numpy as np

from zsim.model.tensors import Segment
from zsim.program.operations import Compute, Effect, Label
from zsim.verification.problem import ToyBatch, ToyProblem
from zsim.verification.ranks import StageRanks, layer_group
from zsim.verification.update_rules import Values

Channel = tuple[Effect, int]
"""A channel is what travels, and the position of the chunk that it is for."""


class StagePasses:
    """These are one step's passes on one stage. Collectives inside a layer are assumed right."""

    def __init__(self, problem: ToyProblem, ranks: StageRanks, batch: ToyBatch) -> None:
        self.problem, self.ranks, self.job = problem, ranks, ranks.job
        self.inputs, self.label = batch.inputs, Label("F", 0)
        shape = (len(batch.inputs), *ranks.owned.shape)
        self.read, self.read_in_backward = np.full((2, *shape), np.nan)
        """For each micro-batch, these are the parameters as forward and backward read them."""
        self.data, self.signal = np.zeros((2, *shape))
        self.shares, self.uses = np.zeros((2, ranks.size))
        self._source_of = np.zeros(ranks.size, dtype=np.intp)
        for number, (group, indices) in enumerate(ranks.sources.items()):
            self.shares[indices], self._source_of[indices] = group.size, number
            for pooled, data in zip(self.data, batch.data, strict=True):
                mean = ranks.sum(data, group) / group.size
                pooled[:, indices] = np.take_along_axis(
                    mean, ranks.global_index[:, indices], axis=1
                )
        for segment in (s for chunk in self.job.chunks for s in chunk.segments):
            self.uses[ranks.indices(segment.tensors)] += 1
        self.outbox: defaultdict[Channel, deque[Values]] = defaultdict(deque)
        """These results wait to be sent."""
        self.arrived: defaultdict[Channel, deque[Values]] = defaultdict(deque)
        self._saved: dict[tuple[int, int], list[Values]] = {}
        """Each segment's input, and the last output, are saved by micro-batch and chunk."""
        self._carried = self._missing()

    def begin(self, label: Label) -> None:
        """Start a pass, with its input or its output's gradient. What has not arrived is NaN."""
        self.label = label
        if label.kind == "F" and self._position == 0:
            self._carried = self.inputs[label.micro_batch]
        elif label.kind == "F":
            self._carried = self._take(Effect.ACTIVATIONS)
        elif label.kind != "W":
            self._backpropagate()

    def finish(self) -> None:
        """End the pass, and hand its result to the neighbouring chunk."""
        kind, micro_batch, chunk, _ = self.label
        if kind == "F":
            activations = self._saved[micro_batch, chunk] = [self._carried]
            for segment in self._segments:
                activations.append(self.problem.forward(activations[-1], self._weight_sum(segment)))
            self._hand_on(Effect.ACTIVATIONS, self._position + 1, activations[-1])
        elif kind != "W":
            self._hand_on(Effect.ACTIVATION_GRADIENTS, self._position - 1, self._carried)

    def send(self, channel: Channel) -> Values:
        """Take the oldest result that waits in this channel, or NaN if there is none."""
        return self.outbox[channel].popleft() if self.outbox[channel] else self._missing()

    def forward(self, work: Compute, parameters: Values) -> None:
        """Record the parameters that a forward or a recomputation reads."""
        indices, read = self.ranks.indices(work.tensors), self.read[self.label.micro_batch]
        found = parameters[:, indices]
        if self.label.kind == "F":  # Backward need not read them again, as after a fused loss.
            read[:, indices] = self.read_in_backward[self.label.micro_batch][:, indices] = found
        else:  # A recomputation must not hide what the first reading was.
            read[:, indices] = (read[:, indices] + found) / 2

    def backward(self, work: Compute, parameters: Values) -> Values:
        """Return each rank's `work.gradients`, summed over the token shares that reach it."""
        batch = self.label.micro_batch
        if self.label.kind != "W":
            indices = self.ranks.indices(work.tensors)
            self.read_in_backward[batch][:, indices] = parameters[:, indices]
        indices = self.ranks.indices(work.gradients)
        data, *read, signal = (
            values[batch][:, indices]
            for values in (self.data, self.read, self.read_in_backward, self.signal)
        )
        mean = self.problem.gradient(data, read[0], read[1], self.uses[indices], signal)
        return mean * self.shares[indices]

    @property
    def _position(self) -> int:
        return self.job.pipeline.position(self.job.pipeline_rank, self.label.chunk)

    @property
    def _segments(self) -> tuple[Segment, ...]:
        return self.job.chunks[self.label.chunk].segments

    def _missing(self) -> Values:
        return np.full(len(self.ranks.ids), np.nan)

    def _take(self, what: Effect) -> Values:
        waiting = self.arrived[what, self._position]
        return waiting.popleft() if waiting else self._missing()

    def _hand_on(self, what: Effect, position: int, values: Values) -> None:
        pipeline = self.job.pipeline
        if 0 <= position < pipeline.length:
            stays = pipeline.rank_at(position) == self.job.pipeline_rank
            (self.arrived if stays else self.outbox)[what, position].append(values)

    def _weight_sum(self, segment: Segment) -> Values:
        """Return the sum of the segment's weights as they were read, each piece once."""
        ranks, total = self.ranks, np.zeros(len(self.ranks.ids))
        kinds = (tuple(t for t in segment.tensors if t.is_expert is kind) for kind in (False, True))
        for tensors in filter(None, kinds):
            indices = ranks.indices(tensors)
            read = self.read[self.label.micro_batch][:, indices]
            own = read.sum(axis=1, where=ranks.is_first[:, indices])
            total += ranks.sum(own, layer_group(tensors[0], self.job.mesh))
        return total

    def _backpropagate(self) -> None:
        _, micro_batch, chunk, _ = self.label
        *inputs, output = self._saved.pop((micro_batch, chunk), None) or [self._missing()]
        if self._position == self.job.pipeline.length - 1:
            grad = self.problem.loss_gradient(output)
        else:
            grad = self._take(Effect.ACTIVATION_GRADIENTS)
        for segment, activation in zip(self._segments[::-1], inputs[::-1], strict=False):
            grad, own = self.problem.backward(activation, grad)
            indices = self.ranks.indices(segment.tensors)
            self.signal[micro_batch][:, indices] += self._group_means(own)[
                :, self._source_of[indices]
            ]
        self._carried = grad

    def _group_means(self, values: Values) -> Values:
        """Return a column for each group in `sources`, with the mean over that group."""
        return np.column_stack([self.ranks.sum(values, g) / g.size for g in self.ranks.sources])
