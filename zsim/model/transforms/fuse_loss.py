"""The fused loss: the head and cross-entropy become one operator that never holds the logits."""

from zsim.model.operators.linear import Linear
from zsim.model.operators.loss import HeadWithLoss, Loss
from zsim.model.operators.operator import Operator, Operators
from zsim.model.operators.pointwise import Activation


def fuse_loss(operators: Operators) -> Operators:
    """A soft cap between the two goes into the kernel. An adapted head cannot be fused."""
    for first, head in enumerate(operators):
        if isinstance(head, Linear) and head.is_head and not head.adapted:
            last = first + (2 if _is_softcap(operators[first + 1]) else 1)
            if isinstance(loss := operators[last], Loss):
                fused = HeadWithLoss(module=head.module, inputs=head.inputs, outputs=loss.outputs)
                return (*operators[:first], fused, *operators[last + 1 :])
    return operators


def _is_softcap(operator: Operator) -> bool:
    return isinstance(operator, Activation) and operator.function == "softcap"
