"""The section on an RL step: its batch, its inference engine and the sync between the two."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from zsim.io.errors import ScenarioError
from zsim.io.schema import ONE_OR_MORE, Bytes, Count, Fraction, Section, one_of
from zsim.scenario.data import Lengths

MOST_SEQUENCES = 1_000_000


class EngineSection(Section):
    """This section describes the inference engine, such as vLLM, that generates the responses."""

    tensor: Count = 1
    """Devices that share one replica of the weights."""
    memory_fraction: Annotated[Fraction, Field(gt=0)] = 0.5
    """Its budget, as a part of the device's whole memory and on top of the trainer's."""
    sleep: bool = True
    """Whether it gives up its weights and KV cache while the trainer works."""
    max_sequences: Count = 256
    """The most sequences that one replica decodes at once."""
    max_length: Count | None = None
    """Tokens that its cache must hold to start; the default is a prompt's and a response's max."""
    ranks: Count | None = None
    """So many of `cluster.ranks` are its own; by default it shares the trainer's devices."""
    server: bool = False
    """Whether those ranks come on top of `cluster.ranks`, as a server that is started apart."""
    asynchronous: bool = False
    """Whether an engine with its own ranks generates the next batch while the trainer works."""


class SyncSection(Section):
    """This section says how the trainer's weights reach the engine."""

    gather: Annotated[str, one_of("piece", "tensor", "block", "model", "adapters")] = "tensor"
    """What a rank gathers at once: a `tensor`, a `block`, the `model`, or only LoRA `adapters`."""
    parts: Count = 1
    """Under `model`, the blocks are gathered in so many parts, as with `move_model_batches`."""
    bucket: Bytes = 0
    """The buffers through which the weights pass."""


class RlSection(Section):
    """This section turns a step into an RL step: sync, generate, log-probs and updates."""

    prompts: Count
    """Prompts in each RL step, over all ranks."""
    generations: Count = 1
    """Responses to each prompt."""
    mini_batch: Count | None = None
    """Sequences in each optimizer step, over all ranks; the default is all."""
    epochs: Count = 1
    """Passes of updates over the same responses."""
    prompt_lengths: Lengths
    """Any form of `data.lengths`, with its `max`."""
    response_lengths: Lengths
    """Any form of `data.lengths`, with its `max`."""
    old_log_probs: bool = True
    """Whether the policy passes over the responses once before it is updated."""
    log_prob_batch: Count | None = None
    """Sequences per rank in a forward of `log_probs`; the default is the updates' micro-batch."""
    log_prob_tokens: Count | None = None
    """In place of that, a budget of tokens."""
    offload: Annotated[
        tuple[Annotated[str, one_of("state", "parameters", "optimizer", "reference")], ...],
        ONE_OR_MORE,
    ] = ()
    """What waits on the host between its phases: `parameters`, `optimizer` or the `reference`."""
    offload_for: Annotated[str, one_of("choice", "all-phases", "generation")] = "all-phases"
    """It is away in `all-phases` that do not need it, or only for `generation`, as in ms-swift."""
    engine: EngineSection = EngineSection()
    """The inference engine."""
    sync: SyncSection = SyncSection()
    """The weights' way to the engine."""

    @property
    def sequences(self) -> int:
        """These are the responses of one RL step."""
        return self.prompts * self.generations

    @property
    def length_limit(self) -> int:
        """These are the most tokens that a prompt and its response can have together."""
        return (self.prompt_lengths.max or 0) + (self.response_lengths.max or 0)

    @property
    def updates(self) -> int:
        """These are the optimizer steps in one RL step."""
        return self.epochs * -(-self.sequences // (self.mini_batch or self.sequences))

    @model_validator(mode="after")
    def _is_one_batch(self) -> Self:
        for key in ("prompt_lengths", "response_lengths"):
            if not getattr(self, key).max:
                raise ScenarioError("this needs its limit, as in {mean: 600, max: 2048}", key)
        if self.sequences > MOST_SEQUENCES:
            raise ScenarioError(f"a step has at most {MOST_SEQUENCES:,} responses", "prompts")
        if (self.mini_batch or 0) > self.sequences:
            raise ScenarioError(f"a step has only {self.sequences:,} sequences", "mini_batch")
        if self.log_prob_batch and self.log_prob_tokens:
            raise ScenarioError("give this or log_prob_batch, not both", "log_prob_tokens")
        return self
