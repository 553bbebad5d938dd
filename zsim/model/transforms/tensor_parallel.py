"""Tensor parallelism: a collective appears wherever a value is not placed as its reader needs."""

from dataclasses import replace

from zsim.model.operators.operator import (
    HIDDEN_STATES,
    Operator,
    Operators,
    TpPlacement,
    between_layers,
)
from zsim.model.operators.redistribute import Redistribute
from zsim.model.workload import Split


def tensor_parallel(operators: Operators, split: Split) -> tuple[Operators, set[str]]:
    """Return one rank's operators, and the modules that see only some of the tokens or heads.

    The hidden states enter and leave a graph in the same placement.
    """
    usual = between_layers(split)
    placements = {HIDDEN_STATES: usual}
    sharded: list[Operator] = []
    partial: set[str] = set()

    def redistributed(name: str, target: TpPlacement, module: str) -> str:
        """Return the name of the value as `target`. All its readers share one collective."""
        source, new = placements[name], f"{name} {target}"
        if source == target:
            return name
        if (source, target) == ("partial", "partial_grad"):
            return redistributed(redistributed(name, usual, module), target, module)
        if new not in placements:
            # A sum is finished in the module that made its terms.
            module = sharded[-1].module if source == "partial" else module
            move = Redistribute(
                module=module, source=source, target=target, inputs=(name,), outputs=(new,)
            )
            sharded.append(move)
            placements[new] = target
        return new

    for operator in operators:
        own, needs, gives = operator.shard([placements[name] for name in operator.inputs], split)
        inputs = [redistributed(*pair, own.module) for pair in zip(own.inputs, needs, strict=True)]
        sharded.append(replace(own, inputs=tuple(inputs)))
        placements |= dict.fromkeys(own.outputs, gives)
        adds_bias_to_own_tokens = gives == "partial" and split.sequence
        if gives in ("shard_tokens", "shard_features") or adds_bias_to_own_tokens:
            partial.add(own.module)
    if not any(operator.is_loss for operator in operators):
        redistributed(sharded[-1].outputs[0], usual, sharded[-1].module)
    return tuple(sharded), partial
