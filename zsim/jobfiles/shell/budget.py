"""Reading a script has one budget for steps and one for bytes."""

from zsim.io.errors import ScenarioError
from zsim.io.units import MIB

MOST_STEPS = 100_000
MOST_BYTES = 16 * MIB


class Budget:
    """Work is charged here before it is done, so a script past a limit is refused quickly."""

    def __init__(self) -> None:
        self.steps = self.bytes = 0

    def step(self, count: int = 1) -> None:
        """Charge for words and statements, or raise a `ScenarioError`."""
        self.steps += count
        if self.steps > MOST_STEPS:
            raise ScenarioError(f"the limit for reading a script is {MOST_STEPS:,} steps")

    def spend(self, count: int) -> None:
        """Charge for text that is built or searched, or raise a `ScenarioError`."""
        self.bytes += count
        if self.bytes > MOST_BYTES:
            raise ScenarioError(
                f"the limit for the text that a script handles is {MOST_BYTES // MIB} MiB"
            )

    @property
    def is_half_spent(self) -> bool:
        """Return whether work that can be done without should stop."""
        return self.steps > MOST_STEPS // 2 or self.bytes > MOST_BYTES // 2
