"""The changes that could lower the peaks of an RL step."""

import math
from collections.abc import Iterator

from zsim.frameworks.framework import Change
from zsim.job.rollout import Rollout
from zsim.program.operations import ROLLOUT_PHASES, STEP_PHASES
from zsim.result.outcome import Outcome

RL_PHASES = ("init", *ROLLOUT_PHASES, *STEP_PHASES)
"""A fix must make all of these fit, since the same settings decide them."""


def _shortfall(outcome: Outcome, *phases: str) -> int:
    """Return the bytes that a device lacks in these phases, with the allocator's margin."""
    fit = outcome.verdict_in(phases).device
    return max(0, fit.margin - fit.room)


def passes_must_shrink(outcome: Outcome, rollout: Rollout) -> bool:
    """Return whether the updates lack memory, or log-probs that have no batch size of their own."""
    shares_size = rollout.scored is outcome.job.batches
    return bool(_shortfall(outcome, *STEP_PHASES, *["log_probs"] * shares_size))


def rl_changes(outcome: Outcome, rollout: Rollout) -> Iterator[Change]:
    """Yield the changes to `rl` and to the budget of tokens that concern the phases in trouble."""
    rl, job = rollout.section, outcome.job
    if outcome.verdict.worst.space == "host":
        yield from ({"rl.offload": [s for s in rl.offload if s != each]} for each in rl.offload)
        return
    if not rl.engine.ranks:
        yield from _smaller_engines(outcome, rollout)
    more = [["optimizer"], ["parameters", "optimizer"]]
    for states in [["reference"], *more] if job.model.reference == "copy" else more:
        if not set(states) <= set(rl.offload):
            yield {"rl.offload": list(dict.fromkeys([*rl.offload, *states]))}
    if _shortfall(outcome, "sync") and rl.sync.gather == "model":
        yield from ({"rl.sync.parts": rl.sync.parts * factor} for factor in (4, 16))
    if _shortfall(outcome, "log_probs"):
        yield from _halved("rl.log_prob_batch", rl.log_prob_batch, 1)
        yield from _halved("rl.log_prob_tokens", rl.log_prob_tokens, rl.length_limit)
    if passes_must_shrink(outcome, rollout):
        budget = job.settings.training.micro_batch_tokens
        yield from _halved("training.micro_batch_tokens", budget, rl.length_limit)


def _smaller_engines(outcome: Outcome, rollout: Rollout) -> Iterator[Change]:
    """Yield sleep, the largest fractions that could fit, and a thinner slice of the weights."""
    engine, settings = rollout.engine, rollout.section.engine
    if not settings.sleep:
        yield {"rl.engine.sleep": True}
    memory = engine.cluster.device.memory
    lacks = _shortfall(outcome, "init", "generate"), _shortfall(outcome, *RL_PHASES)
    for lack in filter(None, lacks[:1] if settings.sleep else lacks):
        if (budget := engine.budget - lack) >= engine.least_budget:
            rounded = math.floor(20 * budget / memory) / 20
            fine = math.floor(100 * budget / memory) / 100
            is_enough = rounded * memory >= engine.least_budget
            yield {"rl.engine.memory_fraction": rounded if is_enough else fine}
        else:  # Split over more devices, the weights leave room for a smaller budget.
            for tensor in (2 * settings.tensor, 4 * settings.tensor):
                if (fraction := math.floor(100 * budget / memory) / 100) > 0:
                    yield {"rl.engine.tensor": tensor, "rl.engine.memory_fraction": fraction}
    if settings.sleep and _shortfall(outcome, "sync"):
        yield {"rl.engine.tensor": 2 * settings.tensor}


def _halved(key: str, size: int | None, least: int) -> Iterator[Change]:
    while size and size > least:
        size = max(size // 2, least)
        yield {key: size}
