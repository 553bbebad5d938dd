"""These sentences say why the runs of a comparison differ."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from zsim.analysis.comparison import are_tied, speed_of, standing
from zsim.report.run_labels import condition_keys, groups_of, label_keys, name_of, names_by
from zsim.report.sentences import listed, value_text
from zsim.result.summary import Row

_MOST_LINES = 6


def rematch_sentence(rows: Sequence[Row], winner: Row) -> tuple[str, bool]:
    """Say how a loser does with the winner's assumed values, and whether that moves the answer."""
    loser = next((row for row in rows if row.get("rematch")), None)
    if not loser:
        return "", False
    name, again = name_of(loser, label_keys(rows)), loser["rematch"]
    if not again["settings"]:
        tried = listed(_assignments(again["tried"]), len(again["tried"]))
        return f"{name} was also run with the winner's {tried}, for no gain that it can use.", False
    lead, left = (_excess(winner, row) for row in (loser, again))
    rests, outcome = "rests on", f"overtakes it by {_excess(again, winner)}"
    if are_tied(again, winner):
        outcome = "the two tie"
    elif speed_of(again) < speed_of(winner):
        rests, outcome = "rests in part on", f"the lead shrinks to {left}"
    what = "an assumed value" if len(again["settings"]) == 1 else "assumed values"
    return (
        f"The winner's {lead} lead over {name} {rests} {what}: given "
        f"{listed(_assignments(again['settings']), len(again['settings']))} too, {name} reaches "
        f"{speed_of(again):,.0f} tokens/s, and {outcome}."
    ), not (are_tied(loser, winner) and are_tied(again, winner))


def _excess(faster: Row, slower: Row) -> str:
    share = speed_of(faster) / max(speed_of(slower), 1e-9) - 1
    return f"{share:.0%}" if share >= 0.095 else f"{share:.1%}"


def _assignments(settings: Mapping[str, Any]) -> list[str]:
    return [f"{key}={value_text(value)}" for key, value in settings.items()]


def assumed_lines(rows: Sequence[Row]) -> str:
    """Return a line for each assumed value that differs, with the runs that assume each."""
    keys, done = label_keys(rows), [row for row in rows if not row["error"]]
    lines = []
    for key in dict.fromkeys(key for row in done for key in row.get("assumed", ())):
        by_value = names_by(done, keys, [row["assumed"].get(key) for row in done])
        by_value.pop(None, None)
        most = max(by_value, key=lambda value: len(by_value[value]))
        is_usual = len(by_value[most]) > 2 and all(key in row["assumed"] for row in done)
        parts = [
            f"{value} for {listed(names)}"
            for value, names in by_value.items()
            if not (is_usual and value == most)
        ]
        lines.append(f"{key} is {'; '.join(parts + [f'otherwise {most}'] * is_usual)}")
    return "\n".join(lines)


def overload_sentence(rows: Sequence[Row]) -> str:
    """Name the tensor that is by itself more than a mean share, if only some maps suffer it."""
    if not (keys := [key for key in label_keys(rows) if key.startswith("sharding.partition")]):
        return ""
    overloaded = [row for row in rows if (row.get("heaviest_tensor_load") or 0) > 1]
    if not overloaded:
        return ""
    worst = max(overloaded, key=lambda row: row["imbalance"])
    tensor = worst["heaviest_tensor"]
    names = (name_of(row, keys) for row in overloaded if row["heaviest_tensor"] == tensor)
    return (
        f"Under {listed(list(dict.fromkeys(names)))}, {tensor} overloads the busiest rank, which "
        f"owns {'up to ' * (len(overloaded) > 1)}{worst['imbalance']:.2f} x the mean."
    )


def balance_lines(rows: Sequence[Row]) -> str:
    """Return a line for each uneven map, the least even first, with its heaviest tensor."""
    done = [row for row in rows if not row["error"]]
    columns = ("imbalance", "busiest_rank", "heaviest_tensor", "heaviest_tensor_load")
    facts = [tuple(map(row.get, columns)) if row.get(columns[2]) else None for row in done]
    by_fact = names_by(done, label_keys(rows), facts)
    uneven = sorted(filter(None, by_fact), key=lambda fact: -fact[0])
    lines = []
    for fact in uneven[:_MOST_LINES]:
        imbalance, rank, tensor, load = fact
        share = "all" if math.isclose(load, imbalance) else f"{min(load / imbalance, 0.99):.0%}"
        who = "every run" if len(by_fact) == 1 else listed(by_fact[fact])
        lines.append(
            f"{who}: rank {rank} owns {imbalance:.2f} x the mean, {share} of it in {tensor}"
        )
    if rest := uneven[_MOST_LINES:]:
        lines.append(f"and {len(rest):,} more, of at most {rest[0][0]:.2f} x the mean")
    return "\n".join(lines)


def groups_sentence(rows: Sequence[Row]) -> str:
    """Say which choice does best within the groups of runs that share a model and a cluster."""
    keys, groups = label_keys(rows), groups_of(rows)
    choices = [key for key in keys if key not in condition_keys(keys)]
    wins, ties = Counter[str](), Counter[str]()
    for group in groups if len(groups) > 1 else ():
        starting = (row for row in group if row["verdict"] not in (None, "out-of-memory"))
        if ranked := sorted(starting, key=standing):
            first, *others = ranked
            wins[name := name_of(first, choices)] += 1
            ties[name] += any(
                standing(row)[:2] == standing(first)[:2] and are_tied(row, first) for row in others
            )
    parts = [
        f"{name} comes first in {count:,}" + f" ({ties[name]:,} in a tie)" * bool(ties[name])
        for name, count in wins.most_common()
    ]
    return f"of the table's {len(groups):,} groups, {listed(parts)}" if parts else ""
