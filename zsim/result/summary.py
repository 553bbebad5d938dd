"""An outcome's figures as plain data. These keys are the public JSON."""

from dataclasses import asdict
from typing import Any

from zsim.partition.placement import sole_owner
from zsim.result.memory import Fit
from zsim.result.outcome import Outcome

Row = dict[str, Any]
_UNEVEN = 1.05


def headline(outcome: Outcome) -> Row:
    """Return the main figures as one flat row, for setting runs side by side."""
    columns, worst = outcome.rank_columns, outcome.verdict.worst
    return {
        "step_time": outcome.step_time,
        "verdict": outcome.verdict.word,
        "verdict_as_read": outcome.verdict.as_read,
        "gaps": [gap.figures() for gap in outcome.gaps],
        "deciding_gaps": [gap.key for gap in outcome.verdict.deciding_gaps],
        **({"epoch_seconds": outcome.epoch.seconds} if outcome.epoch else {}),
        "tokens_per_second": outcome.tokens_per_second,
        "flops_utilization": outcome.flops_utilization,
        **outcome.step_split._asdict(),
        "save_time": outcome.stall.total,
        "peak_bytes": outcome.verdict.device.point.bytes,
        "capacity_bytes": outcome.verdict.device.capacity,
        "reserve_bytes": outcome.verdict.device.reserve,
        "margin_bytes": outcome.verdict.device.margin,
        "room_bytes": worst.room,
        "steady_peak_bytes": int(columns["steady_peak_bytes"].max()),
        "checkpoint_peak_bytes": int(columns["checkpoint_peak_bytes"].max()),
        "node_host_peak_bytes": outcome.verdict.host.point.bytes,
        "worst_space": worst.space,
        "worst_phase": worst.point.phase,
        "imbalance": outcome.balance.imbalance,
        **outcome.step_time_range.figures(),
        "cannot_resume": fault.reason if (fault := outcome.checkpoint_fault) else None,
    }


def heaviest_tensor(outcome: Outcome) -> Row:
    """Return the busiest rank, and where the map is uneven, the tensor that loads it most.

    That tensor's load is the rank's elements of it, over all that the mean rank owns.
    """
    layout, name, most = outcome.least_even_layout, None, 0
    ownership, tensors = layout.ownership, layout.job.model.trainable
    owned = ownership.owned(tensors)
    rank = int(owned.argmax())
    for tensor in tensors if outcome.balance.imbalance >= _UNEVEN else ():
        may_lead = tensor.elements > most and sole_owner(ownership[tensor]) in (rank, None)
        if may_lead and (elements := int(ownership.owned([tensor])[rank])) > most:
            name, most = tensor.name, elements
    return {
        "busiest_rank": outcome.balance.busiest_rank,
        "heaviest_tensor": name,
        "heaviest_tensor_load": most / float(owned.mean()) if name else None,
    }


def summary(outcome: Outcome) -> dict[str, Any]:
    """Return every figure that takes no further run, as `zsim run --json` names them."""
    columns, remarks = outcome.rank_columns, outcome.job.remarks
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    balance = asdict(outcome.balance) | {"empty_ranks": list(outcome.balance.empty_ranks)}
    return headline(outcome) | {
        "trainable_parameters": outcome.trainable_parameters,
        "epoch": outcome.epoch and outcome.epoch._asdict(),
        "rl_phases": outcome.rl_step and outcome.rl_step.phases,
        "bubble": outcome.step_parts.bubble,
        "exposed_by_axis": outcome.step_parts.exposed_by_axis,
        "framework": outcome.framework.name,
        "follows": outcome.framework.follows,
        "device": fit_figures(outcome.verdict.device),
        "host": fit_figures(outcome.verdict.host),
        "balance": balance | outcome.loads.figures(),
        "warnings": outcome.warnings,
        "notes": remarks.notes,
        "assumptions": remarks.assumptions,
        "ranks": [dict(zip(columns, row, strict=True)) for row in rows],
    }


def fit_figures(fit: Fit) -> dict[str, Any]:
    """Return a memory space's peak, where and when it falls, and what makes it up."""
    point, first = fit.point, fit.first_overflow
    return {
        "rank" if fit.space == "device" else "node": point.holder,
        **({"pipeline_rank": fit.pipeline_rank or 0} if fit.space == "device" else {}),
        "step": point.step,
        "phase": point.phase,
        "peak_bytes": point.bytes,
        "reserve_bytes": fit.reserve,
        "margin_bytes": fit.margin,
        "capacity_bytes": fit.capacity,
        "room_bytes": fit.room,
        "first_overflow": first and {"step": first.step, "phase": first.phase},
        "allocations": [
            {"name": h.name, "category": h.category.value, "bytes": h.bytes} for h in point.holdings
        ],
    }
