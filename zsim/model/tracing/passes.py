"""What can be told about a forward's calls only once they are all known."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from zsim.model.tracing.format import TracedCall


class _NotProportional(Exception):
    pass


def mark_attention_and_head(calls: Sequence[TracedCall]) -> list[TracedCall]:
    """Return the calls with unfused attention marked, and each head just before its loss."""
    marked = _with_attention_marked(calls)
    for loss in [call for call in marked if call.kind["operator"] == "loss"]:
        marked = _with_head(marked, loss)
    return marked


def for_any_micro_batch(two: list[TracedCall], three: list[TracedCall]) -> list[TracedCall] | None:
    """Generalize the calls for two samples and for three, or return None if not just sizes vary."""
    if [call[1:] for call in two] != [call[1:] for call in three]:
        return None
    try:
        return [a._replace(kind=_scaled(a.kind, b.kind)) for a, b in zip(two, three, strict=True)]
    except _NotProportional:
        return None


def longest_attention(calls: Sequence[TracedCall]) -> int:
    """Return the most queries that attention has in one sample, or 1 without attention."""
    attention = (c.kind for c in calls if "attention" in (c.kind["operator"], c.kind.get("kind")))
    return max((kind["sizes"][1] for kind in attention), default=1)


def modules_with_gradients(calls: Sequence[TracedCall]) -> set[str]:
    """Return the modules whose parameters backward reaches."""
    wanted, modules = set(calls[-1].outputs), set()
    for kind, module, inputs, outputs in reversed(calls):
        if wanted.isdisjoint(outputs):
            continue
        if kind["operator"] == "generic":
            wanted.update(inputs[n] for each in kind.get("derivatives", ()) for n in each["of"])
        else:
            wanted.update(inputs)
        if kind["operator"] in ("parameter", "linear", "lookup"):
            modules.add(module)
    return modules


def _scaled(two: Any, three: Any, key: str = "") -> Any:
    if two == three:
        return two
    if isinstance(two, dict) and two.keys() == three.keys():
        return {name: _scaled(two[name], three[name], name) for name in two}
    if isinstance(two, list) and len(two) == len(three):
        return [_scaled(a, b, key) for a, b in zip(two, three, strict=True)]
    if key in ("shape", "sizes") and isinstance(two, int) and 3 * two == 2 * three:
        return f"{two // 2}b"
    raise _NotProportional


def _with_attention_marked(calls: Sequence[TracedCall]) -> list[TracedCall]:
    """Mark the matmuls of two activations around a softmax, which are unfused attention."""
    soft = {call.module for call in calls if call.kind.get("name") in ("softmax", "safe_softmax")}
    weights: set[int] = set()
    for kind, _, inputs, outputs in calls:
        if kind["operator"] == "parameter" or (inputs and weights.issuperset(inputs)):
            weights.update(outputs)
    marked = []
    for call in calls:
        is_matmul = call.kind["operator"] == "matmul" and weights.isdisjoint(call.inputs)
        attends = is_matmul and call.module in soft
        marked.append(call._replace(kind=call.kind | {"kind": "attention"}) if attends else call)
    return marked


def _with_head(calls: list[TracedCall], loss: TracedCall) -> list[TracedCall]:
    """Give the loss its cast, and put the head just before it, as `training.loss` expects."""
    *body, end = calls
    makers = {value: call for call in body for value in call.outputs}
    readers = Counter(value for call in body for value in call.inputs)
    new, gone = loss, []
    source = makers[loss.inputs[0]]
    if source.kind == {"operator": "cast", "target": "fp32"} and readers[source.outputs[0]] == 1:
        new = loss._replace(kind=loss.kind | {"upcasts": True}, inputs=source.inputs)
        gone, source = [source], makers[source.inputs[0]]
    moved = []
    if source.kind["operator"] == "linear" and readers[source.outputs[0]] == 1:
        gone.append(source)
        moved.append(source._replace(kind=source.kind | {"is_head": True}))
    # The loss itself holds the logits for as long as the model's outputs would.
    held = {value for call in gone for value in call.outputs}
    end = end._replace(inputs=(end.inputs[0], *(v for v in end.inputs[1:] if v not in held)))
    if len(end.kind["derivatives"][0]["of"]) > 1 or end.inputs[0] in held:
        return calls
    body = [call for call in body if not any(call is each for each in gone)]
    return [*(each for c in body for each in ([*moved, new] if c is loss else [c])), end]
