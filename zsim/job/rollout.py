"""What an RL job has besides its updates."""

from typing import NamedTuple

from zsim.generation.engine import Engine
from zsim.samples.batches import Batches
from zsim.scenario.rl import RlSection


class Rollout(NamedTuple):
    """A rollout is the generation of one RL step's responses, and the passes that score them."""

    section: RlSection
    engine: Engine
    scored: Batches
    """These are the micro-batches of `log_probs`."""
    scoring_passes: float
    """Each model makes so many forwards on a rank in `log_probs`. A short one is a fraction."""
    training_passes: float
    """A rank trains on so many micro-batches in all the updates."""

    @property
    def tokens(self) -> float:
        """Return the tokens of one RL step's prompts and responses."""
        return self.section.sequences * self.engine.prompt + float(self.engine.responses.sum())
