"""How even an ownership map is: a sentence, and the screen that `zsim partition` prints."""

from collections.abc import Sequence

from rich.console import Group

from zsim.analysis.partitions import Candidate
from zsim.io.errors import rank_list
from zsim.io.units import format_bytes
from zsim.report.console import TextTable, table
from zsim.result.outcome import Outcome

PARTITION_LEGEND = (
    "* in use. State is the optimizer's. A ratio is the busiest rank over the mean. Above bound: "
    "the most that a better map of whole tensors could gain. Idle ranks have nothing to update."
)
MESH_LEGEND = (
    "All ranks of the mesh count, with their experts, so unequal stages raise every ratio. "
    "Above bound is that of the shard group where it is highest."
)
_NOTICEABLE_PADDING = 5e-4


def balance_sentence(outcome: Outcome) -> str:
    """Say how evenly the optimizer state is owned, and what keeps it from being more even."""
    balance, layout = outcome.balance, outcome.least_even_layout
    partition, ranks = layout.partition.name, layout.ownership.ranks
    if ranks == 1 and outcome.job.mesh.size("tensor") * len(outcome.layouts) > 1:
        return "the mesh splits the model, and each rank holds the whole state of its own part"
    if ranks == 1:
        return "nothing is sharded, so every rank holds the whole state and nothing is saved"
    parts = [f"{partition}: rank {balance.busiest_rank} owns {balance.imbalance:.2f} x the mean"]
    if len(outcome.layouts) > 1:
        whose = "experts" if layout.of_experts else "dense tensors"
        stage = f" of stage {layout.pipeline_rank}" if outcome.job.pipeline.ranks > 1 else ""
        parts[0] += f" of its shard group, the least even (the {whose}{stage})"
    if outcome.job.settings.optimizer.name == "muon" and (loads := outcome.loads).update_imbalance:
        parts.append(
            f"the busiest has {loads.state_imbalance:.2f} x the mean bytes "
            f"and {loads.update_imbalance:.2f} x the mean update time"
        )
    if partition == "balanced" and outcome.loads.above_bound is not None:
        parts.append(f"{outcome.loads.above_bound:.1%} above the lower bound for whole tensors")
    if balance.limiting_tensor:
        parts.append(f"{balance.limiting_tensor} alone is above the mean")
    if balance.useful_ranks and not balance.split_tensors:
        parts.append(
            f"with whole tensors, past {balance.useful_ranks:,} ranks "
            "the busiest rank's optimizer state stops shrinking"
        )
    if empty := balance.empty_ranks:
        parts.append(
            f"nothing to update on {len(empty):,} of {ranks:,} ranks ({rank_list(empty, 2)})"
        )
    if balance.padding >= _NOTICEABLE_PADDING:
        parts.append(f"padding adds {balance.padding:.1%}")
    return "; ".join(parts)


def partition_table(shown: Sequence[Candidate]) -> TextTable:
    """Return a row for each partition strategy, with a star on the one in use."""
    loads_headers = ("largest state", "state ratio", "update time ratio", "above bound")
    headers = ("partition", *loads_headers, "tensors cut", "idle ranks", "padding")
    rows = [
        [
            f"{name} *" if is_own else name,
            format_bytes(loads.state_bytes.max()),
            f"{loads.state_imbalance:.2f}",
            "" if loads.update_imbalance is None else f"{loads.update_imbalance:.2f}",
            "" if loads.above_bound is None else f"{loads.above_bound:.1%}",
            f"{balance.split_tensors:,}",
            f"{len(balance.empty_ranks):,}",
            f"{balance.padding:.2%}",
        ]
        for name, is_own, balance, loads in shown
    ]
    return TextTable(headers, rows)


def partition_screen(shown: Sequence[Candidate], on_mesh: bool) -> Group:
    """Return the table of partition strategies, and its legend."""
    legend = f"{PARTITION_LEGEND} {MESH_LEGEND}" if on_mesh else PARTITION_LEGEND
    return Group(table(*partition_table(shown)), "", legend)
