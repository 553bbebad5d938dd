"""What further runs reveal about one: its limits, and a way out if it does not fit."""

from typing import Any, NamedTuple

from zsim.analysis.limits import Limit, limits_of
from zsim.analysis.remedies import Remedy, remedy_for
from zsim.result.outcome import Outcome


class Advice(NamedTuple):
    limits: list[Limit]
    remedy: Remedy | None

    def figures(self) -> dict[str, Any]:
        return {
            "limits": [limit._asdict() for limit in self.limits],
            "remedy": self.remedy and self.remedy.figures(),
        }


def advice_on(outcome: Outcome) -> Advice:
    return Advice(limits_of(outcome), remedy_for(outcome))
