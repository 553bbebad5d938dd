"""What moves in the steady step, whose it is and who waits, in words and as tables."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from zsim.io.errors import nodes_named, ranks_named
from zsim.io.units import format_bytes, format_seconds
from zsim.mesh import Counts
from zsim.report.console import TextTable
from zsim.report.excerpt import select_ranks
from zsim.result.outcome import Outcome
from zsim.result.timeline import MISSING, Timeline, distinct_spans
from zsim.result.traffic import step_traffic

SpanRow = Mapping[Any, Any]
"""This is a row of the timeline, with its `seconds`. A missing number is None."""
LINKS = {
    "intra_node": "inside nodes",
    "inter_node": "between nodes",
    "pcie": "PCIe",
    "storage": "storage",
}
_MOST_TRANSFERS = 6
_MOST_CLASSES = 16
_NOTICEABLE_WAIT_SHARE = 0.02
_COST_HEADERS = ("time", "exposed", "share of step")


def largest_first(sizes: ArrayLike, exposed: ArrayLike) -> Counts:
    """Return the order of some transfers: the largest first, and of one size the most exposed."""
    return np.lexsort((np.negative(exposed), np.negative(sizes)))


def _largest_transfers(outcome: Outcome) -> tuple[Timeline, Counts]:
    """Return the busiest rank's steady step, and the rows of its transfers, the largest first."""
    spans = distinct_spans(outcome, select_ranks(outcome, 1).ranks)
    rows = np.flatnonzero(spans["kind"] == "transfer")
    return spans, rows[largest_first(spans["bytes"][rows], spans["exposed"][rows])]


def largest_sentence(outcome: Outcome) -> str:
    """Describe the largest transfer and the costliest operation, if anything is transferred."""
    spans, transfers = _largest_transfers(outcome)
    if not len(transfers):
        return ""
    (first,) = spans.rows(transfers[:1])
    equals = spans["count"][spans["bytes"] == first["bytes"]].sum()
    rivals = f" (the costliest of {equals:,} that size)" if equals > 1 else ""
    sentence = (
        f"the largest transfer{rivals} is {format_bytes(first['bytes'])}{_in_calls(first)}: "
        f"{_payload(first)}, "
        f"sent by {sender(first)}. It takes {format_seconds(first['seconds'])} and stops compute "
        f"for {format_seconds(first['exposed'])}, {_share(outcome, first['exposed'])} of the step"
    )
    calls, exposed = Counter[str](), defaultdict[str, float](float)
    for row in step_traffic(outcome.cohort_steps, outcome.job.cluster.ranks):
        calls[row.op] += row.calls
        exposed[row.op] += row.exposed
    op = max(sorted(exposed), key=exposed.__getitem__, default="")
    if calls[op] == 1 or not exposed[op]:
        return sentence
    return (
        f"{sentence}. Over a step {op} costs most: {calls[op]:,} calls stop it for "
        f"{format_seconds(exposed[op])}, {_share(outcome, exposed[op])}"
    )


def largest_table(outcome: Outcome) -> TextTable:
    """Return the busiest rank's largest transfers."""
    spans, transfers = _largest_transfers(outcome)
    rows = [
        [
            *(_payload(span), format_bytes(span["bytes"]), sender(span), _link(span["link"])),
            *_cost_cells(outcome, span["seconds"], span["exposed"]),
        ]
        for span in spans.rows(transfers[:_MOST_TRANSFERS])
    ]
    return TextTable(("transfer", "size", "sent by", "slowest link", *_COST_HEADERS), rows)


def traffic_table(outcome: Outcome) -> TextTable:
    """Return the mean rank's transfers in a step, by operation and link."""
    rows = [
        [
            *(f"{row.op}, {_link(row.link)}", f"{row.calls:,}", format_bytes(row.bytes)),
            *_cost_cells(outcome, row.seconds, row.exposed),
        ]
        for row in step_traffic(outcome.cohort_steps, outcome.job.cluster.ranks)
    ]
    return TextTable(("operation and slowest link", "calls", "bytes", *_COST_HEADERS), rows)


def _cost_cells(outcome: Outcome, seconds: float, exposed: float) -> list[str]:
    return [format_seconds(seconds), format_seconds(exposed), _share(outcome, exposed)]


def waiting_sentence(outcome: Outcome) -> str:
    """Say who waits for whom, if a rank or a node is slow or the waiting is noticeable."""
    first, *rest = [*filter(None, (_slow_node_sentence(outcome), *_for_ranks(outcome)))] or [""]
    return ". ".join([first, *(text[0].upper() + text[1:] for text in rest)])


def _slow_node_sentence(outcome: Outcome) -> str:
    cluster = outcome.job.cluster
    if not (nodes := [node for node, factor in cluster.slow_nodes.items() if factor > 1]):
        return ""
    exposed = 0.0
    for step in outcome.cohort_steps:
        is_slowed = step.spans.slow_nodes(cluster, int(step.ranks[0])) != MISSING
        weight = len(step.ranks) / cluster.ranks
        exposed += weight * step.spans.totals(step.exposed)[is_slowed].sum()
    ranks = ranks_named(np.flatnonzero(cluster.network_slowness > 1).tolist(), 2)
    slowness = _how_slow([cluster.slow_nodes[node] for node in nodes])
    who = f"{nodes_named(nodes)} ({ranks}), whose network is {slowness}"
    if not exposed:
        return f"no rank stands still for {who}"
    return (
        f"transfers that cross {who}, stop the mean rank for {format_seconds(exposed)}, "
        f"{_share(outcome, exposed)} of the step"
    )


def _for_ranks(outcome: Outcome) -> list[str]:
    """Return the sentences on waiting for other ranks."""
    waiting, stragglers = outcome.step_split.waiting, outcome.job.cluster.stragglers
    if not waiting or (not stragglers and waiting < _NOTICEABLE_WAIT_SHARE * outcome.step_time):
        return []
    cost = f"the mean rank waits {format_seconds(waiting)}, {_share(outcome, waiting)} of the step"
    busiest = int(select_ranks(outcome, 1).ranks[0])
    if stragglers.get(busiest, 1) > 1:
        rest = [r for r, factor in stragglers.items() if 1 < factor != stragglers[busiest]]
        also = f"also slow: {_stragglers_named(outcome, rest)}" if rest else ""
        return [f"{_straggler_sentence(outcome, busiest)}; {cost}", also]
    return [_with_cause(outcome, cost), _lesser_straggler_sentence(outcome)]


def _with_cause(outcome: Outcome, cost: str) -> str:
    waiting, bubble = outcome.step_split.waiting, outcome.step_parts.bubble
    if bubble > waiting / 2:
        # Stages also wait for one that a slow node holds up, which no schedule would cure.
        why = "for other stages" if outcome.job.cluster.slow_nodes else "the pipeline's bubble"
        return f"{cost}; {format_seconds(bubble)} of that is {why}"
    selection = select_ranks(outcome, _MOST_CLASSES)
    spans = distinct_spans(outcome, selection.ranks)
    if not (waits := spans["waits_for"] != MISSING).any():
        return cost
    class_size = np.bincount(selection.ranks, [len(ranks) for ranks in selection.classes])
    seconds = (spans["end"] - spans["start"]) * spans["count"] * class_size[spans["rank"]]
    waited = np.bincount(spans["waits_for"][waits], seconds[waits])
    return f"{cost}, most of all for rank {waited.argmax()}"


def _straggler_sentence(outcome: Outcome, busiest: int) -> str:
    cluster = outcome.job.cluster
    alike = [r for r, factor in cluster.stragglers.items() if factor == cluster.stragglers[busiest]]
    if len(alike) == cluster.ranks:
        return f"every rank is {_how_slow([cluster.stragglers[busiest]])}"
    count = cluster.ranks - len(alike)
    others = f"{count:,} ranks wait" if count > 1 else "rank waits"
    sentence = f"the other {others} for {_stragglers_named(outcome, alike)}"
    spans = distinct_spans(outcome, np.array([busiest]))
    sizes = spans["group_size"]
    if not (groups := dict.fromkeys(spans["group"][(sizes != MISSING) & (sizes < cluster.ranks)])):
        return sentence
    whose = "their groups" if alike[1:] else f"its groups ({'; '.join(groups)})"
    return f"{sentence}: first those in {whose}, and through them the rest"


def _lesser_straggler_sentence(outcome: Outcome) -> str:
    """Say who waits for stragglers, none of which is the busiest rank."""
    if not (slow := [r for r, factor in outcome.job.cluster.stragglers.items() if factor > 1]):
        return ""
    cohorts = set(outcome.run.cohort_of_rank[slow].tolist())
    waits = np.array([step.waiting_for(cohorts) for step in outcome.cohort_steps])
    who, them = _stragglers_named(outcome, slow), "them" if slow[1:] else "it"
    sentence = f"{who}, {'are' if slow[1:] else 'is'} not the busiest"
    if not (waiting := np.flatnonzero(waits[outcome.run.cohort_of_rank]).tolist()):
        return f"{sentence}, and no rank waits for {them}"
    return (
        f"{sentence}, but {ranks_named(waiting, 3)} {'wait' if waiting[1:] else 'waits'} for "
        f"{them}, {'up to ' if waiting[1:] else ''}{format_seconds(waits.max())} a step"
    )


def _stragglers_named(outcome: Outcome, ranks: list[int]) -> str:
    slowness = _how_slow([outcome.job.cluster.stragglers[rank] for rank in ranks])
    return f"{ranks_named(ranks)}, {'stragglers' if ranks[1:] else 'a straggler'} {slowness}"


def _how_slow(factors: list[float]) -> str:
    return f"{'up to ' if min(factors) < max(factors) else ''}{max(factors):g} x as slow"


def span_text(span: SpanRow) -> str:
    """Return all that is known of a span, one fact on each line."""
    seconds = format_seconds(span["seconds"])
    if span["kind"] == "compute":
        lines = [f"{span['phase']}: {span['name']}", f"{seconds} on rank {span['rank']}"]
    elif span["kind"] == "wait":
        lines = [f"rank {span['rank']} waits {seconds} for {awaited(span)}", f"at {span['name']}"]
    else:
        group = span["group_size"] and f"{span['axis']} group of {span['group_size']:,}"
        lines = [
            _payload(span),
            f"{format_bytes(span['bytes'])}{_in_calls(span)}, sent by {sender(span)}",
            ", ".join(filter(None, (group, _link(span["link"])))),
            f"{seconds}, of which {format_seconds(span['exposed'])} exposed",
        ]
        if span["slow_node"] is not None:
            lines.append(f"held up by the slow network of node {span['slow_node']}")
    if span["critical"]:
        lines.append("on the critical path")
    return "\n".join(lines)


def sender(span: SpanRow) -> str:
    """Name the rank or the ranks that send a transfer."""
    if span["group_size"] is None:
        return "each rank"
    if span["root"] is None:
        return f"ranks {span['group']}"
    owner = f"rank {span['root']}"
    return f"ranks {span['group']} to {owner}" if span["op"] == "reduce" else owner


def awaited(span: SpanRow) -> str:
    """Name the rank that a wait is for."""
    return "other ranks" if span["waits_for"] is None else f"rank {span['waits_for']}"


def _payload(span: SpanRow) -> str:
    what = str(span["name"]).removeprefix(f"{span['op']} ")
    tensors = "" if span["tensors"] in ("", what) else f" ({span['tensors']})"
    return f"{span['op']} of {what}{tensors}"


def _in_calls(span: SpanRow) -> str:
    return f" in {int(span['calls']):,} calls" if span["calls"] > 1 else ""


def _link(link: str) -> str:
    return LINKS.get(link, link)


def _share(outcome: Outcome, seconds: float) -> str:
    return f"{seconds / outcome.step_time:.1%}"
