"""A whole run's days and cost, in words."""

from collections.abc import Sequence

from zsim.analysis.whole_run import whole_run_of
from zsim.io.units import format_seconds
from zsim.result.outcome import Outcome


def amount(value: float, digits: int = 3) -> str:
    """Rounded, and never with an exponent above one."""
    rounded = float(f"{value:.{digits}g}")
    return f"{rounded:,.0f}" if rounded >= 10 ** (digits - 1) else f"{rounded:g}"


def with_range(value: float, ends: Sequence[float], unit: str = "") -> str:
    return f"{amount(value)}{unit} ({amount(ends[0], 2)} to {amount(ends[1], 2)})"


def without_resume(outcome: Outcome) -> str:
    """Return the words that end a sentence on restarts, if the scenario turns the resume off."""
    is_off = outcome.job.settings.checkpoint.resume == "none"
    return "; checkpoint.resume is none, so loading the checkpoint is not counted" if is_off else ""


def whole_run_sentence(outcome: Outcome) -> str:
    """Empty unless the scenario has the run's tokens or a price."""
    job, whole = outcome.job, whole_run_of(outcome)
    tokens, price = job.settings.training.tokens, job.settings.cluster.price
    if not tokens and price:
        cost = amount(price * job.cluster.ranks / 3600 * 1e9 / outcome.tokens_per_second)
        return f"a billion tokens cost {cost} at {price:g} a GPU-hour; set training.tokens for more"
    if tokens and (fault := outcome.checkpoint_fault):
        return f"no days or cost are given, since the checkpoint cannot resume: {fault.reason}"
    if not whole:
        return "failures come faster than saves, so the run never ends" if tokens else ""
    days = with_range(whole.days.value, whole.days[1:], " days")
    hours = with_range(whole.gpu_hours.value, whole.gpu_hours[1:], " GPU-hours")
    cost = with_range(whole.cost.value, whole.cost[1:]) if whole.cost else ""
    return (
        ("if it fitted, " if outcome.verdict.word == "out-of-memory" else "")
        + f"{whole.steps:,} steps take {days} and {hours}"
        + (f", and cost {cost} at {price:g} a GPU-hour" if cost else "")
        + f"\nthe goodput is {whole.goodput:.2%}: the rest goes to a save every "
        f"{format_seconds(whole.save_interval)} and to {amount(whole.failures, 2)} expected "
        f"failures with their restarts{without_resume(outcome)}"
    )
