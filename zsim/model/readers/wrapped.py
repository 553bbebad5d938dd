"""Gives an inventory the operators of its config, through wrappers, adapters and another head."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from zsim.gaps import Gap
from zsim.io.errors import ScenarioError
from zsim.model.families.builder import Config
from zsim.model.model import Model, no_activations, with_tensors
from zsim.model.operators.attention import SharedTables
from zsim.model.operators.linear import Linear
from zsim.model.readers import live
from zsim.model.readers.config import described_by
from zsim.model.tensors import Module, Tensor
from zsim.model.transforms.lora import Lora, with_adapters
from zsim.model.workload import SampleBatch

_WRAPPERS = re.compile(
    r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module|base_layer|"
    r"original_module)\."
)
_ADAPTER_NAME = re.compile(r"\.(lora_[AB]|modules_to_save)\.[^.]+(?=\.)")
_OF_EMBEDDING = re.compile(r"\.lora_embedding_([AB])\.[^.]+$")
_ADDED = re.compile(r"(.+)\.(lora_A|modules_to_save)\.[^.]+")
_UNKNOWN = no_activations("the tensors are not those of the config's model")
_NEEDS_TORCH = no_activations("the inventory's config is of no built-in family", live.INSTALL)
_OTHER_HEAD = Gap(
    key="config",
    reason="the head is not a language model's, so its matrices are taken to meet every token, "
    "and its loss is not counted",
    memory="either",
    settle="Give zsim.from_torch a sample, with which it traces the head.",
)


def with_operators_of(config: Config, listed: Model, sample: SampleBatch) -> Model:
    """Give the `listed` tensors the operators of the config's model, or a gap on why not."""
    described, gap = described_by(config), _UNKNOWN
    if described:
        listed = replace(listed, architecture=described.architecture)
        if matched := _matched(described, listed):
            return matched
    if not live.is_available():
        gap = _UNKNOWN if described else _NEEDS_TORCH
    else:
        with suppress(ScenarioError):  # An inventory may carry a config that transformers lacks.
            if matched := _matched(live.traced("", config, sample), listed):
                return matched
    if described and (matched := _matched(_with_head_of(listed, described), listed)):
        return matched
    return replace(listed, gaps=(gap,))


def _matched(described: Model, listed: Model) -> Model | None:
    if not described.graphs:
        return None
    own = _by_described_name(listed, described)
    try:
        described = _with_adapters_of(own, described)
    except ScenarioError:
        return None
    theirs = {name: t for t in described.tensors for name in t.names}
    # Each adapter may have a rank of its own.
    if own.keys() != theirs.keys() or any(
        own[name].shape != t.shape for name, t in theirs.items() if not t.is_adapter
    ):
        return None
    new: dict[Tensor, Tensor] = {}
    for name, tensor in own.items():
        known_as = new.get(tensor, tensor).known_as
        new[tensor] = replace(
            tensor,
            is_expert=theirs[name].is_expert,
            is_adapter=theirs[name].is_adapter,
            known_as=known_as if name in tensor.names else (*known_as, name),
        )

    def counterpart(module: Module, tensor: Tensor) -> Tensor:
        """Find a tensor by its name in that module, since the listed ones may not be tied."""
        inside = (name for name in tensor.names if name.rpartition(".")[0] == module.name)
        return new[own[next(inside, tensor.name)]]

    modules = [
        replace(m, tensors=tuple(counterpart(m, t) for t in m.tensors)) for m in described.modules
    ]
    keys = "graphs", "blocks", "patching", "traced_with", "notes", "gaps", "unused"
    taken = {key: getattr(described, key) for key in keys}
    return with_tensors(listed, new).with_modules(modules, **taken)


def _by_described_name(listed: Model, described: Model) -> dict[str, Tensor]:
    """Whatever stands before the first tensor's name, such as `module.`, is a wrapper's."""
    own = {_unwrapped(name): t for t in listed.tensors for name in t.names}
    first = described.tensors[0].name
    root, _, anchor = first.partition(".")
    for ending, restored in ((first, ""), (anchor, f"{root}.")):  # A base model has no root.
        if name := next((n for n in own if f".{n}".endswith(f".{ending}")), None):
            prefix = name.removesuffix(ending)
            return {
                restored + n.removeprefix(prefix) if n.startswith(prefix) else n: tensor
                for n, tensor in own.items()
            }
    return own


def _unwrapped(name: str) -> str:
    plain = _ADAPTER_NAME.sub(r".\1", _WRAPPERS.sub("", name))
    return _OF_EMBEDDING.sub(r".lora_\1.weight", plain)


def _with_adapters_of(own: dict[str, Tensor], described: Model) -> Model:
    found = [match for name in own if (match := _ADDED.fullmatch(name))]
    if not found:
        return described

    def pattern(kind: str) -> tuple[str, ...]:
        names = [re.escape(match[1]) for match in found if match[2] == kind]
        return ("|".join(names),) if names else ()

    lora = Lora(rank=1, targets=pattern("lora_A"), modules_to_save=pattern("modules_to_save"))
    return with_adapters(described, lora)


def _with_head_of(listed: Model, described: Model) -> Model:
    """Return the described model with the listed modules in place of its head's missing ones."""
    own, last = _by_described_name(listed, described), described.graphs[-1]
    head = described.segments[-1].modules
    lacking = [m for m in head if not all(f"{m.name}.{_leaf(t)}" in own for t in m.tensors)]
    dropped = {m.name for m in head[head.index(lacking[0]) :]} if lacking else set()
    end = next((n for n, op in enumerate(last.operators) if op.module in dropped), None)
    operators = list(last.operators[:end])
    modules = [module for module in described.modules if module.name not in dropped]
    tensors = {tensor: None for module in modules for tensor in module.tensors}
    states = last.operators[end].inputs[0] if end is not None else last.operators[-1].outputs[0]
    hidden = described.architecture.hidden if described.architecture else 0
    for module in _other_modules(own, {name for t in tensors for name in t.names}):
        if described.block_of(module.name):
            return replace(described, graphs=())
        modules.append(module)
        tensors |= dict.fromkeys(module.tensors)
        if any(_leaf(t) == "weight" and t.shape[1:] == (hidden,) for t in module.tensors):
            operators.append(Linear(module=module.name, inputs=(states,), outputs=(module.name,)))
    if not operators:
        operators.append(SharedTables(module="", inputs=(states,), outputs=("end",), masks=0))
    graph = last._replace(operators=tuple(operators))
    model = replace(described, tensors=tuple(tensors), modules=tuple(modules), gaps=(_OTHER_HEAD,))
    untied = {t: replace(t, aliases=tuple(n for n in t.aliases if n in own)) for t in tensors}
    model = with_tensors(model, untied)
    has_head = not model.segments[-1].is_block
    return replace(model, graphs=(*described.graphs[:-1], *([graph] if has_head else [])))


def _other_modules(own: dict[str, Tensor], known: set[str]) -> Iterator[Module]:
    by_module: dict[str, list[Tensor]] = {}
    for name, tensor in own.items():
        if name not in known and ".lora_" not in name and ".modules_to_save." not in name:
            by_module.setdefault(name.rpartition(".")[0], []).append(Tensor(name, tensor.shape))
    for name, tensors in by_module.items():
        is_linear = any(len(tensor.shape) == 2 for tensor in tensors)
        yield Module(name, "linear" if is_linear else "other", tuple(tensors))


def _leaf(tensor: Tensor) -> str:
    return tensor.name.rpartition(".")[2]
