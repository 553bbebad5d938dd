"""The model as one rank computes with it, before any sharding over data."""

from dataclasses import replace
from functools import lru_cache, partial

from zsim.model.model import Graph, Model, rewritten, with_tensors
from zsim.model.operators.loss import FUSED_LOSSES, FusedLinearLoss, fuse_loss
from zsim.model.operators.operator import Operators
from zsim.model.tensors import Tensor
from zsim.model.transforms.tensor_parallel import tensor_parallel
from zsim.model.workload import Split, Workload


def local_model(model: Model, workload: Workload) -> Model:
    """Return the model with one rank's shapes, and with the collectives that those need.

    Where a dimension does not divide evenly, this is the rank with the most. The result is `model`
    itself where nothing is divided or fused.
    """
    return _local_model(model, workload.split, FUSED_LOSSES.get(workload.loss))


def in_own_layers(model: Model, split: Split) -> Model:
    """Return the whole model as the framework builds its layers."""
    rewrite = split.style.rewrite
    return rewrite(model) if rewrite and model.graphs and not model.traced_with else model


@lru_cache(maxsize=32)
def _local_model(model: Model, split: Split, fused: type[FusedLinearLoss] | None) -> Model:
    if split.untied:  # The parameter groups need the tied model too, which is then cached.
        return _untied(_local_model(model, replace(split, untied=False), fused))  # type: ignore[arg-type]
    if model.graphs and fused:
        model = rewritten(model, partial(fuse_loss, fused=fused))
    model = in_own_layers(model, split)
    dims = split.dims
    if max(dims.tensor, dims.expert, dims.expert_tensor, split.vocab_multiple) > 1:
        model = _sharded(model, split)
    return model


def _sharded(model: Model, split: Split) -> Model:
    plans: dict[int, _ShardPlan] = {}
    shards: dict[Tensor, Tensor] = {}
    graphs: list[Graph] = []
    for graph, segments in model.graphs_with_segments():
        if (plan := plans.get(id(graph.operators))) is None:
            plan = plans[id(graph.operators)] = _ShardPlan(graph.operators, split)
        graphs.append(graph._replace(operators=plan.operators))
        for tensor in (t for segment in segments for t in segment.tensors):
            if tensor not in shards:
                shards[tensor] = plan.shard_of(tensor, graph.prefix)
    return replace(with_tensors(model, shards), graphs=tuple(graphs))


class _ShardPlan:
    """This says how the weights of one list of operators are sharded."""

    def __init__(self, operators: Operators, split: Split) -> None:
        self.split, self.operators, self.partial = split, operators, set[str]()
        if split.dims.tensor > 1:
            self.operators, self.partial = tensor_parallel(operators, split)
        self.dims = {op.path(name): d for op in operators for name, d in op.shard_dims().items()}
        ends = (op for op in operators if op.spans_vocabulary())
        self.vocabulary = {op.path(name) for op in ends for name in op.shard_dims()}

    def shard_of(self, tensor: Tensor, prefix: str) -> Tensor:
        split, whole = self.split, list(tensor.shape)
        names = [name.removeprefix(prefix) for name in tensor.names]
        name = next((name for name in names if name in self.dims), names[0])
        dim = self.dims.get(name)
        ranks = split.dims.expert_tensor if tensor.is_expert else split.dims.tensor
        if dim is not None and name in self.vocabulary:
            multiple = split.vocab_multiple * (ranks if split.style.pads_vocabulary_per_rank else 1)
            whole[dim] += -whole[dim] % multiple
        shape = list(whole)
        if dim is not None:
            shape[dim] = -(-shape[dim] // ranks)
        if tensor.is_expert:
            shape[0] = -(-shape[0] // split.dims.expert)
        module = name.rpartition(".")[0]
        if tensor.is_adapter:  # Beside a split matrix, the whole factor meets a part of the other.
            module = module.rpartition(".")[0]
        is_partial = module in self.partial or (
            tensor.is_adapter and f"{module}.weight" in self.dims
        )
        return replace(
            tensor,
            shape=tuple(shape),
            whole_shape=tuple(whole),
            shard_dim=dim if ranks > 1 else None,
            partial_gradient=ranks > 1 and dim is None and not tensor.is_expert and is_partial,
        )


def _untied(model: Model) -> Model:
    """Give the last segment its own copy of each tensor that it shares with the first."""
    first, last = model.segments[0], model.segments[-1]
    shared = [t for t in last.tensors if t in first.tensors and t.aliases and first is not last]
    if not shared:
        return model
    originals = {t: replace(t, aliases=()) for t in shared}
    copies = {
        t: replace(t, name=t.aliases[-1], aliases=t.aliases[:-1], copy_of=originals[t])
        for t in shared
    }
    head = [replace(m, tensors=tuple(copies.get(t, t) for t in m.tensors)) for m in last.modules]
    model = with_tensors(model, originals)
    modules = (*model.modules[: -len(head)], *head)
    tensors = (*model.tensors, *copies.values())
    return model.with_modules(modules, tensors=tensors)
