"""A classifier or a reward model: a few scores take the place of the vocabulary's logits."""

from dataclasses import replace
from functools import partial

from zsim.io.errors import ScenarioError
from zsim.io.schema import Count, Section
from zsim.model.model import Model, rewritten, with_tensors
from zsim.model.operators.linear import Linear
from zsim.model.operators.loss import Loss
from zsim.model.operators.operator import Operators
from zsim.model.tensors import Module, Tensor

SCORE = "score"
"""transformers' models for sequence classification give their head this name."""
_KEY = "model.head"


class Head(Section):
    """This is a classifier's or a reward model's head, in place of the vocabulary's."""

    labels: Count
    """The outputs for each token: 1 for a reward model."""
    keeps_logits: bool = False
    """Whether the vocabulary's head still makes fp32 logits, as under TRL's value head."""


def with_head(model: Model, head: Head) -> Model:
    """Return the model with `score` for its head. A tied embedding stays, untied."""
    old = _vocabulary_head(model)
    weight = Tensor(f"{SCORE}.weight", (head.labels, old.tensors[0].shape[-1]))
    if head.keeps_logits:
        return _beside_logits(model, old, weight)
    modules = [Module(SCORE, "linear", (weight,)) if m is old else m for m in model.modules]
    dropped = set(old.tensors).difference(t for module in modules for t in module.tensors)
    tensors = (*(t for t in model.tensors if t not in dropped), weight)
    untied = {
        t: replace(t, aliases=tuple(a for a in t.aliases if not a.startswith(f"{old.name}.")))
        for t in old.tensors
    }
    model = with_tensors(model.with_modules(modules, tensors=tensors), untied)
    return rewritten(model, _traced_scores if model.traced_with else _scores)


def _beside_logits(model: Model, old: Module, weight: Tensor) -> Model:
    """No loss reads the logits, so a head that is not tied gets no gradient."""
    from zsim.model.operators.traced import Cast

    after = model.modules.index(old) + 1
    modules = (*model.modules[:after], Module(SCORE, "linear", (weight,)), *model.modules[after:])
    model = model.with_modules(modules, tensors=(*model.tensors, weight))
    unused = {t: replace(t, trainable=False) for t in old.tensors if not t.aliases}
    scores = _traced_scores if model.traced_with else _scores

    def with_logits(operators: Operators) -> Operators:
        for index, head in enumerate(operators):
            if _is_head(head):
                logits = replace(head, outputs=("unused logits",))
                wide = Cast(
                    module=head.module,
                    inputs=logits.outputs,
                    outputs=("wide logits",),
                    target="fp32",
                )
                return (*operators[:index], logits, wide, *scores(operators)[index:])
        return operators

    return rewritten(with_tensors(model, unused), with_logits)


def _vocabulary_head(model: Model) -> Module:
    names = {name for name, op in model.named_operators() if _is_head(op)}
    heads = [m for m in model.modules if m.name in (names if model.graphs else ("lm_head",))]
    if not heads:
        raise ScenarioError("this model has no head over a vocabulary to replace", _KEY)
    return heads[-1]


def _is_head(operator: object) -> bool:
    return isinstance(operator, Linear) and operator.is_head


def _scores(operators: Operators) -> Operators:
    score = partial(Linear, module=SCORE, is_head=True, is_classifier=True)
    new = (score(inputs=op.inputs, outputs=op.outputs) if _is_head(op) else op for op in operators)
    return tuple(new) if any(map(_is_head, operators)) else operators


def _traced_scores(operators: Operators) -> Operators:
    """What a trace does after its head has the vocabulary's shapes, so a plain loss replaces it."""
    for index, head in enumerate(operators := _scores(operators)):
        if _is_head(head):
            loss = Loss(module="loss", inputs=head.outputs, outputs=operators[-1].outputs)
            return (*operators[: index + 1], loss)
    return operators
