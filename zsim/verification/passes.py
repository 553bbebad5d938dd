"""One stage's forward and backward passes: their activations, and the gradients they make."""

from collections import defaultdict, deque

import numpy as np

from zsim.model.tensors import Segment, Tensors
from zsim.program.operations import Compute, Effect, Label
from zsim.verification import pieces
from zsim.verification.network import Network
from zsim.verification.problem import Problem, StepData
from zsim.verification.rules import Values

Way = tuple[Effect, int]
"""What travels, and the position of the chunk that it is for."""


class Passes:
    """The collectives inside a layer are not run: they are taken to do what `Network` says."""

    def __init__(self, problem: Problem, network: Network, batch: StepData) -> None:
        self.problem, self.network, self.job = problem, network, network.job
        self.inputs, self.label = batch.inputs, Label("F", 0)
        shape = (len(batch.inputs), *network.owned.shape)
        self.read, self.read_in_backward = np.full((2, *shape), np.nan)
        """By micro-batch, the parameters as each direction read them."""
        self.data, self.signal = np.zeros((2, *shape))
        self.shares, self.uses = np.zeros((2, network.size))
        self._source_of = np.zeros(network.size, dtype=np.intp)
        for number, (group, places) in enumerate(network.sources.items()):
            self.shares[places], self._source_of[places] = group.size, number
            for pooled, data in zip(self.data, batch.data, strict=True):
                mean = network.sum(data, group) / group.size
                pooled[:, places] = np.take_along_axis(mean, network.in_whole[:, places], axis=1)
        for segment in (s for chunk in self.job.chunks for s in chunk.segments):
            self.uses[network.places(segment.tensors)] += 1
        self.made: defaultdict[Way, deque[Values]] = defaultdict(deque)
        """Results that wait to be sent, or for another of this stage's chunks."""
        self.arrived: defaultdict[Way, deque[Values]] = defaultdict(deque)
        self._kept: dict[tuple[int, int], list[Values]] = {}
        """By micro-batch and chunk: each segment's input, then the last one's output."""
        self._entering = self._missing()

    def begin(self, label: Label) -> None:
        self.label = label
        if label.kind == "F":
            first = self._position == 0
            self._entering = (
                self.inputs[label.micro_batch] if first else self._take(Effect.ACTIVATIONS)
            )
        elif label.kind != "W":
            self._spread_signal()

    def finish(self) -> None:
        kind, micro_batch, chunk, _ = self.label
        if kind == "F":
            activations = self._kept[micro_batch, chunk] = [self._entering]
            for segment in self._segments:
                activations.append(self.problem.forward(activations[-1], self._sum(segment)))
            self._hand_on(Effect.ACTIVATIONS, self._position + 1, activations[-1])
        elif kind != "W":
            self._hand_on(Effect.ACTIVATION_GRADIENTS, self._position - 1, self._entering)

    def send(self, way: Way) -> Values:
        return self.made[way].popleft() if self.made[way] else self._missing()

    def forward(self, work: Compute, parameters: Values) -> None:
        places, read = self.network.places(work.tensors), self.read[self.label.micro_batch]
        found = parameters[:, places]
        if self.label.kind == "F":  # Backward need not read them again, as after a fused loss.
            read[:, places] = self.read_in_backward[self.label.micro_batch][:, places] = found
        else:  # A recomputation must not hide what the first reading was.
            read[:, places] = (read[:, places] + found) / 2

    def backward(self, work: Compute, parameters: Values) -> Values:
        """Each rank's gradients of `work.gradients`, summed over the shares that reach it."""
        batch = self.label.micro_batch
        if self.label.kind != "W":
            places = self.network.places(work.tensors)
            self.read_in_backward[batch][:, places] = parameters[:, places]
        places = self.network.places(work.gradients)
        data, *read, signal = (
            values[batch][:, places]
            for values in (self.data, self.read, self.read_in_backward, self.signal)
        )
        mean = self.problem.gradient(data, read[0], read[1], self.uses[places], signal)
        return mean * self.shares[places]

    @property
    def _position(self) -> int:
        return self.job.pipeline.position(self.job.pipeline_rank, self.label.chunk)

    @property
    def _segments(self) -> tuple[Segment, ...]:
        return self.job.chunks[self.label.chunk].segments

    def _missing(self) -> Values:
        return np.full(len(self.network.ranks), np.nan)

    def _take(self, what: Effect) -> Values:
        waiting = self.arrived[what, self._position]
        return waiting.popleft() if waiting else self._missing()

    def _hand_on(self, what: Effect, position: int, values: Values) -> None:
        pipeline = self.job.pipeline
        if 0 <= position < pipeline.length:
            stays = pipeline.rank_at(position) == self.job.pipeline_rank
            (self.arrived if stays else self.made)[what, position].append(values)

    def _sum(self, segment: Segment) -> Values:
        """Of its weights as they were read, each piece once."""
        network, total = self.network, np.zeros(len(self.network.ranks))
        for tensors in _dense_and_experts(segment.tensors):
            places = network.places(tensors)
            read = self.read[self.label.micro_batch][:, places]
            own = read.sum(axis=1, where=network.first[:, places])
            total += network.sum(own, pieces.layer_group(tensors[0], self.job.mesh))
        return total

    def _spread_signal(self) -> None:
        _, micro_batch, chunk, _ = self.label
        *inputs, output = self._kept.pop((micro_batch, chunk), None) or [self._missing()]
        is_last = self._position == self.job.pipeline.length - 1
        flowing = (
            self.problem.loss_gradient(output)
            if is_last
            else self._take(Effect.ACTIVATION_GRADIENTS)
        )
        for segment, activation in zip(self._segments[::-1], inputs[::-1], strict=False):
            flowing, own = self.problem.backward(activation, flowing)
            self.signal[micro_batch][:, self.network.places(segment.tensors)] += self._pooled(
                own, segment
            )
        self._entering = flowing

    def _pooled(self, values: Values, segment: Segment) -> Values:
        """For each of the segment's elements, the mean over the shares that reach it."""
        network = self.network
        means = np.column_stack([network.sum(values, g) / g.size for g in network.sources])
        return means[:, self._source_of[network.places(segment.tensors)]]


def _dense_and_experts(tensors: Tensors) -> list[Tensors]:
    kinds = (tuple(t for t in tensors if t.is_expert is kind) for kind in (False, True))
    return [some for some in kinds if some]
