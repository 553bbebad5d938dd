"""Writes a pipeline rank's sends and receives."""

from zsim.frameworks.job import Job
from zsim.frameworks.pipeline.exchanges import Exchange, Message
from zsim.program.operations import Collective, Effect, Pass
from zsim.program.writer import Writer


class Messenger:
    def __init__(self, job: Job, out: Writer) -> None:
        self.job, self.out = job, out
        self._operations: dict[Message, Collective] = {}
        self._written: dict[tuple[tuple[Exchange, ...], str], Pass] = {}

    def write(self, exchanges: tuple[Exchange, ...], step: int, phase: str) -> None:
        """As a pass of their own, so that the passes around them stay alike."""
        if not exchanges:
            return
        if earlier := self._written.get((exchanges, phase)):
            self.out.rerun(earlier, step)
            return
        self._written[exchanges, phase] = self.out.begin(step, phase)
        for exchange in exchanges:
            for message in exchange.sends + exchange.receives:
                self._post(message)
            self.out.wait(*(self._operations[message] for message in exchange.awaits))

    def _post(self, message: Message) -> None:
        if message in self._operations:
            self.out.reissue(self._operations[message])
            return
        pipeline, (source, target) = self.job.pipeline, message
        sends, is_forward = pipeline.rank_at(source) == self.job.pipeline_rank, source < target
        own, other = (source, target) if sends else (target, source)
        chunk, peer = self.job.chunks[own // pipeline.ranks], pipeline.rank_at(other)
        size = chunk.output_bytes if own < other else chunk.input_bytes
        what = "activations" if is_forward else "gradients"
        effect = Effect.ACTIVATIONS if is_forward else Effect.ACTIVATION_GRADIENTS
        post, way = (self.out.send, "to") if sends else (self.out.recv, "from")
        self._operations[message] = post(
            f"{what} for chunk {target}",
            size,
            peer,
            f"{what} {way} stage {peer}",
            effect=effect,
            chunk=target,
        )
