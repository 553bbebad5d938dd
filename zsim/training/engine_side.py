"""What the inference engine takes from a trainer's devices, and when."""

from zsim.generation.engine import WORKSPACE
from zsim.job.rollout import Rollout
from zsim.program.operations import Allocate, Category
from zsim.training.stage import Stage

_WEIGHTS = "engine's weights"


class EngineSide:
    """Writes the engine's memory and its generation. One on ranks of its own takes no memory."""

    def __init__(self, stage: Stage, rollout: Rollout) -> None:
        self.out, self.rollout = stage.out, rollout
        self.engine, self.settings = rollout.engine, rollout.section.engine
        self.keeps_weights = rollout.section.sync.gather == "adapters"
        """Where only adapters are sent, a sleeping engine keeps the base model on the host."""
        self.held: dict[str, Allocate] = {}

    def start(self) -> None:
        """Take the whole budget, as vLLM does at start-up even if it then sleeps."""
        if self.keeps_weights and self.settings.sleep and not self.settings.ranks:
            self.out.allocate(_WEIGHTS, Category.ENGINE, self.engine.replica.weight_bytes, "host")
        self.wake_weights()
        self._wake_cache()
        self._sleep()

    def wake_weights(self) -> None:
        """Make room for the weights, which wake before the cache does."""
        if self._take(_WEIGHTS, self.engine.replica.weight_bytes):
            self._copy_kept_weights()

    def generate(self) -> None:
        """Generate the responses. A trainer waits for them, unless the engine is asynchronous."""
        self._wake_cache()
        if not self.settings.asynchronous:
            name = "wait for the engine" if self.settings.ranks else "generate"
            # A straggler among the engine's ranks stretches this again.
            pace = 1.0 if self.settings.ranks else self.engine.pace
            self.out.compute(name, self.engine.decoding.seconds / pace)
        self._sleep()

    def _wake_cache(self) -> None:
        self._take("engine's KV cache", self.engine.cache_bytes)
        self._take("engine's workspace", WORKSPACE)

    def _take(self, name: str, size: int) -> bool:
        if is_new := name not in self.held and not self.settings.ranks:
            self.held[name] = self.out.allocate(name, Category.ENGINE, size)
        return is_new

    def _sleep(self) -> None:
        if self.settings.sleep and self.held:
            self._copy_kept_weights()
            self.out.free(*self.held.values())
            self.held = {}

    def _copy_kept_weights(self) -> None:
        if self.keeps_weights:
            self.out.copy(_WEIGHTS, self.engine.replica.weight_bytes, "pcie")
