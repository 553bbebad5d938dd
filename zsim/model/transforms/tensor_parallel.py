"""Tensor parallelism: a collective appears wherever a value is not placed as its reader needs."""

from dataclasses import replace
from typing import NamedTuple

from zsim.model.operators.attention import Attend
from zsim.model.operators.linear import Linear, Lookup, Tokens
from zsim.model.operators.loss import HeadWithLoss, Loss
from zsim.model.operators.operator import STREAM, Operator, Operators
from zsim.model.operators.pointwise import FirstToken, Join, Slice
from zsim.model.operators.redistribute import Placement, Redistribute
from zsim.model.split import Split


class Parallelized(NamedTuple):
    operators: Operators
    partial: frozenset[str]
    """The modules in which a tensor rank sees only a part of the tokens or of the heads."""


def tensor_parallel(operators: Operators, split: Split) -> Parallelized:
    """One rank's operators. The stream enters and leaves a graph in the same placement."""
    rewriter = _Rewriter(split)
    for operator in operators:
        rewriter.add(operator)
    last = rewriter.operators[-1]
    if not any(isinstance(operator, Loss | HeadWithLoss) for operator in operators):
        rewriter.moved(last.outputs[0], rewriter.stream, last.module)
    return Parallelized(tuple(rewriter.operators), frozenset(rewriter.partial))


class _Rewriter:
    def __init__(self, split: Split) -> None:
        self.split = split
        self.stream = Placement.TOKENS if split.sequence else Placement.WHOLE
        self.placements = {STREAM: self.stream}
        self.operators: list[Operator] = []
        self.partial: set[str] = set()

    def add(self, operator: Operator) -> None:
        found = [self.placements[name] for name in operator.inputs]
        needs, gives = self._placements(operator, found)
        inputs = tuple(
            self.moved(name, need, operator.module)
            for name, need in zip(operator.inputs, needs, strict=True)
        )
        self.operators.append(replace(self._narrowed(operator, needs), inputs=inputs))
        self.placements |= dict.fromkeys(operator.outputs, gives)
        adds_bias_to_own_tokens = gives is Placement.PARTIAL and self.stream is Placement.TOKENS
        if gives in (Placement.TOKENS, Placement.FEATURES) or adds_bias_to_own_tokens:
            self.partial.add(operator.module)

    def moved(self, name: str, target: Placement, module: str) -> str:
        """The name of the value in the placement `target`. All its readers share one collective."""
        source, new = self.placements[name], f"{name} {target.name.lower()}"
        if source is target:
            return name
        if source is Placement.PARTIAL and target is Placement.SHARED:
            return self.moved(self.moved(name, self.stream, module), target, module)
        if new not in self.placements:
            # A sum is finished in the module that made its terms.
            where = self.operators[-1].module if source is Placement.PARTIAL else module
            self.operators.append(
                Redistribute(
                    module=where, source=source, target=target, inputs=(name,), outputs=(new,)
                )
            )
            self.placements[new] = target
        return new

    def _placements(
        self, operator: Operator, found: list[Placement]
    ) -> tuple[list[Placement], Placement]:
        """What the operator needs of its inputs, and how its outputs are placed."""
        if isinstance(operator, Tokens | Lookup):
            is_cut = isinstance(operator, Lookup) and operator.is_vocabulary
            return found, Placement.PARTIAL if is_cut else Placement.WHOLE
        if isinstance(operator, HeadWithLoss):
            return [Placement.SHARED], Placement.WHOLE
        if isinstance(operator, Linear) and operator.cut == "outputs":
            return [Placement.SHARED], Placement.FEATURES
        if isinstance(operator, Linear) and operator.cut == "inputs":
            return found, Placement.PARTIAL
        if isinstance(operator, Loss | FirstToken):
            stays = found == [Placement.FEATURES] and self.split.loss_parallel
            return (found if stays else [Placement.WHOLE]), Placement.WHOLE
        if isinstance(operator, Slice) and found == [Placement.FEATURES]:
            cuts_a_head = min(operator.widths) // self.split.tensor < operator.unit
            return ([Placement.SHARED] if cuts_a_head else found), Placement.FEATURES
        return self._alike(found)

    def _alike(self, found: list[Placement]) -> tuple[list[Placement], Placement]:
        """An operator that works on each token, or on each head, by itself."""
        if Placement.FEATURES in found:
            needs: list[Placement] = [
                Placement.SHARED if p is Placement.TOKENS else p for p in found
            ]
            return needs, Placement.FEATURES
        common = Placement.WHOLE if Placement.WHOLE in found else self.stream
        return [common] * len(found), common

    def _narrowed(self, operator: Operator, needs: list[Placement]) -> Operator:
        ranks = self.split.tensor
        if isinstance(operator, Attend):
            heads, kv_heads = (max(1, n // ranks) for n in (operator.heads, operator.kv_heads))
            return replace(operator, heads=heads, kv_heads=kv_heads)
        if isinstance(operator, Slice) and needs[0] in (Placement.FEATURES, Placement.SHARED):
            widths = (max(width // ranks, operator.unit) for width in operator.widths)
            return replace(operator, widths=tuple(widths))
        if isinstance(operator, Join) and Placement.FEATURES in needs:
            return replace(operator, columns=operator.columns // ranks)
        if isinstance(operator, Loss):
            return replace(operator, is_split=needs == [Placement.FEATURES])
        if isinstance(operator, HeadWithLoss):
            return replace(operator, is_split=True)
        return operator
