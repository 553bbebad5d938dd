"""A step's limits are found by removing each possible cause in turn, and running it again."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from zsim.analysis.batching import BatchingGain, batching_gains
from zsim.analysis.fixes import Fix, fix_for
from zsim.engine.garbage import collector_paused
from zsim.engine.run import run
from zsim.hardware.cluster import Cluster
from zsim.hardware.devices import Link
from zsim.io.errors import nodes_named, rank_list
from zsim.io.progress import working
from zsim.program.operations import (
    STEP_PHASES,
    Compute,
    Copy,
    Operation,
    Program,
    Time,
    Timed,
    Wait,
    Work,
)
from zsim.result.outcome import Outcome
from zsim.result.rl_step import RlStep
from zsim.result.timing import step_window
from zsim.simulation.run import simulate

_FREE_LINK = Link(1e30, latency=0.0)
_NOTICEABLE = 0.005
_UNEXPLAINED = 0.1
_WORTH_A_RUN = 0.05
_BETWEEN, _BOTH = "the link between nodes", "the network, inside and between nodes at once"


class Limit(NamedTuple):
    """A limit is a cause of lost time, with the step time that removing it would give."""

    cause: str
    step_time_without: float


class Advice(NamedTuple):
    """Advice is what limits a job's step, a fix if it does not fit, and better ways to batch."""

    limits: list[Limit]
    fix: Fix | None
    batching: Sequence[BatchingGain] = ()

    def figures(self) -> dict[str, Any]:
        """Return the `limits`, the `remedy` and the `batching` of `zsim run --json`."""
        return {
            "limits": [limit._asdict() for limit in self.limits],
            "remedy": self.fix and self.fix.figures(),
            "batching": [gain.figures() for gain in self.batching],
        }


def advice_on(outcome: Outcome) -> Advice:
    """Return the advice on an outcome, which takes further simulations."""
    return changes_for(outcome)._replace(limits=limits_of(outcome))


def changes_for(outcome: Outcome) -> Advice:
    """Return the advice without the limits, which take several runs even if all is well."""
    return Advice([], fix_for(outcome), batching_gains(outcome))


@collector_paused()
@working("finding what limits the step")
def limits_of(outcome: Outcome) -> list[Limit]:
    """Return the causes that cost at least half a percent of the step, the largest first."""
    found: list[Limit] = []
    typical = outcome.typical
    for cause, program, cluster in _suspects(typical, found):
        start, end = step_window(run(program, cluster), outcome.steady_step)
        if end - start < typical.step_time * (1 - _NOTICEABLE):
            found.append(Limit(cause, end - start))
    if step := outcome.rl_step:
        return _limits_of_rl(step, [Limit(c, seconds / typical.step_time) for c, seconds in found])
    if outcome.epoch:
        stretch = outcome.step_time / typical.step_time
        found = [Limit(cause, stretch * seconds) for cause, seconds in found]
    if typical.cpu_share > _WORTH_A_RUN:
        # The program holds only paced times, so it has to be written again.
        free = simulate(outcome.scenario.replace({"cluster.device.dispatch_seconds": 0}))
        if free.step_time < outcome.step_time * (1 - _NOTICEABLE):
            found.append(Limit("the CPU's issuing of kernels", free.step_time))
    return sorted(_without_echoes(outcome, found), key=lambda limit: limit.step_time_without)


def _limits_of_rl(step: RlStep, of_update: list[Limit]) -> list[Limit]:
    """Return an RL step's limits, given the share of an optimizer step that each cause leaves."""
    shorter = {"generation": step._replace(generate=0.0), "the sync": step._replace(sync=0.0)}
    for cause, share in of_update:
        shorter[f"{cause} in the updates"] = step._replace(update=step.update * share)
    limits = (Limit(cause, each.seconds) for cause, each in shorter.items())
    noticed = (each for each in limits if each.step_time_without < step.seconds * (1 - _NOTICEABLE))
    return sorted(noticed, key=lambda limit: limit.step_time_without)


def _suspects(outcome: Outcome, found: list[Limit]) -> Iterator[tuple[str, Program, Cluster]]:
    """Yield each possible cause with a run that lacks it. The caller adds to `found`."""
    cluster = outcome.job.cluster
    phases = ("init", *STEP_PHASES)
    program = tuple(
        p for p in outcome.run.program if p.step <= outcome.steady_step and p.phase in phases
    )
    steady = {id(p.operations): p.operations for p in program if p.step == outcome.steady_step}
    work = {op for operations in steady.values() for op in operations if isinstance(op, Work)}
    yield "compute", _without(program, Compute), replace(cluster, stragglers={}, jitter=0.0)
    if cluster.nodes > 1:
        yield _BETWEEN, program, replace(cluster, inter_node=_FREE_LINK)
    if cluster.ranks_per_node > 1:
        yield "the link inside nodes", program, replace(cluster, intra_node=_FREE_LINK)
    gained = sum(outcome.step_time - f.step_time_without for f in found if f.cause != "compute")
    unexplained = outcome.step_split.exposed_communication - gained
    # A collective over both links waits for the slower, so freeing only one may gain nothing.
    has_both = min(cluster.nodes, cluster.ranks_per_node) > 1
    if has_both and unexplained > _UNEXPLAINED * outcome.step_time:
        free = replace(cluster, intra_node=_FREE_LINK, inter_node=_FREE_LINK)
        yield _BOTH, program, free
    if any(isinstance(op, Copy) for op in work):
        yield "PCIe", _without(program, Copy), cluster
    if uneven := [op.seconds for op in work if isinstance(op, Compute) and np.ndim(op.seconds)]:
        owner = int(np.array(uneven).sum(axis=0).argmax())
        even = _retimed(program, lambda op: float(np.mean(op.seconds)))
        yield f"owner {owner}'s larger share", even, cluster
    yield from ((cause, program, sound) for cause, sound in _without_each_unevenness(cluster))


def _without_each_unevenness(cluster: Cluster) -> Iterator[tuple[str, Cluster]]:
    if cluster.slow_nodes:
        yield _slow_network(cluster), replace(cluster, slow_nodes={})
    if cluster.stragglers:
        who = "stragglers" if len(cluster.stragglers) > 1 else "straggler"
        cause = f"{who} {rank_list(sorted(cluster.stragglers))}"
        yield cause, replace(cluster, stragglers={})
    if cluster.jitter:
        yield "jitter", replace(cluster, jitter=0.0)


def _slow_network(cluster: Cluster) -> str:
    return f"slow {nodes_named(sorted(cluster.slow_nodes))}"


def _without_echoes(outcome: Outcome, found: list[Limit]) -> list[Limit]:
    """Leave out the whole network, if slow nodes explain most of what it costs."""
    gains = {limit.cause: outcome.step_time - limit.step_time_without for limit in found}
    slow = gains.get(_slow_network(outcome.job.cluster), 0.0)
    echoes = {cause for cause in (_BETWEEN, _BOTH) if gains.get(cause, 0.0) < 2 * slow}
    return [limit for limit in found if limit.cause not in echoes]


def _without(program: Program, kind: type[Work]) -> Program:
    return _retimed(program, lambda op: 0.0 if isinstance(op, kind) else op.seconds)


def _retimed(program: Program, seconds: Callable[[Work], Time]) -> Program:
    """Return a copy of the program in which each piece of work takes `seconds(work)`."""
    copies: dict[Operation | Timed, Operation] = {}
    lists = {id(each.operations): each.operations for each in program}
    for operation in (op for operations in lists.values() for op in operations):
        if isinstance(operation, Timed | Wait) and operation not in copies:
            changes: dict[str, object] = {"after": tuple(copies[op] for op in operation.after)}
            if isinstance(operation, Work):
                changes["seconds"] = seconds(operation)
            copies[operation] = replace(operation, **changes)  # type: ignore[arg-type]
    # Passes that shared a list still do, so that they are still replayed.
    retimed = {key: [copies.get(op, op) for op in own] for key, own in lists.items()}
    return tuple(replace(each, operations=retimed[id(each.operations)]) for each in program)
