"""The PyTorch operators that zsim has an operator for, as a GPU would run them.

Each function takes the log and PyTorch's own arguments, and gives the result, or NotImplemented
for a use that is to be traced like any other call.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from zsim.model.tracing.log import CallLog

aten = torch.ops.aten


def _matmul(log: CallLog, left: Any, right: Any, bias: Any = None) -> Any:
    *batch, rows, inner = left.shape
    if right.shape[-2] != inner:
        raise ValueError(f"{list(left.shape)} cannot be multiplied by {list(right.shape)}")
    result = right.new_empty(*batch, rows, right.shape[-1])
    module = None if batch else _owner_of_weight(log, right)
    if module is not None and (bias is None or log.parameter(bias) == (module, "bias")):
        kind = {"operator": "linear", "transposed": right.stride(0) != 1}
        log.add_values(kind, module, [log.read(left)], [result])
    else:
        sizes = [math.prod(batch), rows, right.shape[-1], inner]
        operands = [left, right] if bias is None else [left, right, bias]
        log.add({"operator": "matmul", "sizes": sizes}, operands, [result])
    return result


def _added_matmul(log: CallLog, bias: Any, left: Any, right: Any, **_: Any) -> Any:
    return _matmul(log, left, right, bias)


def _grouped_matmul(log: CallLog, left: Any, right: Any, *_: Any, **__: Any) -> Any:
    if (left.ndim, right.ndim) != (2, 3):
        return NotImplemented
    (rows, inner), (groups, _inner, columns) = left.shape, right.shape
    result = right.new_empty(rows, columns)
    kind = {"operator": "matmul", "sizes": [1, rows, columns, inner], "groups": groups}
    log.add(kind, [left, right], [result])
    return result


def _solve(log: CallLog, triangle: Any, source: Any, *, left: bool = True, **_: Any) -> Any:
    if not left or triangle.shape[:-2] != source.shape[:-2]:
        return NotImplemented
    result = source.new_empty(source.shape)
    kind = {"operator": "solve", "sizes": [math.prod(source.shape[:-2])]}
    log.add(kind, [triangle, source], [result])
    return result


def _convolution(log: CallLog, source: Any, weight: Any, bias: Any, *settings: Any) -> Any:
    result = aten.convolution(source.to(weight.dtype), weight, bias, *settings)
    is_transposed, groups = settings[3], settings[5]
    channels, window = weight.shape[0] // groups, math.prod(weight.shape[1:])
    if is_transposed:
        sizes = [groups, source.numel() // weight.shape[0], window, channels]
    else:
        sizes = [groups, result.numel() // weight.shape[0], channels, window]
    kind = {"operator": "convolution", "shape": list(result.shape), "sizes": sizes}
    log.add(kind, [source, weight] if bias is None else [source, weight, bias], [result])
    return result


def _attention(
    log: CallLog,
    queries: Any,
    keys: Any,
    values: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **_: Any,
) -> Any:
    if queries.ndim != 4:  # No fused kernel takes it.
        return NotImplemented
    (batch, heads, length, width), value_width = queries.shape, values.shape[-1]
    if width == value_width:
        result = torch.empty_like(queries, dtype=values.dtype)
    else:
        result = values.new_empty(batch, length, heads, value_width).transpose(1, 2)
    kind = {
        "operator": "attention",
        "sizes": [batch, length, keys.shape[2]],
        "heads": heads,
        "kv_heads": keys.shape[1],
        "head_dim": width,
        "value_dim": value_width,
        "causal": is_causal,
        "dropout": dropout_p > 0,
    }
    log.add(kind, [queries, keys, values, *([] if attn_mask is None else [attn_mask])], [result])
    return result


def _lookup(log: CallLog, table: Any, ids: Any, *_: Any) -> Any:
    if (module := _owner_of_weight(log, table)) is None:
        return NotImplemented
    result = table.new_empty(*ids.shape, table.shape[1])
    log.add_values({"operator": "lookup"}, module, [log.read(ids)], [result])
    return result


def _cross_entropy(
    log: CallLog,
    logits: Any,
    labels: Any,
    weight: Any = None,
    reduction: int = 1,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Any:
    if logits.ndim != 2 or labels.is_floating_point() or label_smoothing or not reduction:
        return NotImplemented
    result = logits.new_empty(())
    log.add({"operator": "loss", "upcasts": False}, [logits], [result])
    return result


def _owner_of_weight(log: CallLog, tensor: Any) -> str | None:
    place = log.parameter(tensor)
    is_weight = place and place[1] == "weight" and log.dimensions(tensor) == 2
    return place[0] if place and is_weight and torch.is_grad_enabled() else None


RECORDERS: dict[Any, Callable[..., Any]] = {
    aten.mm.default: _matmul,
    aten.bmm.default: _matmul,
    aten.addmm.default: _added_matmul,
    aten.baddbmm.default: _added_matmul,
    aten._grouped_mm.default: _grouped_matmul,
    aten.linalg_solve_triangular.default: _solve,
    aten.convolution.default: _convolution,
    aten.scaled_dot_product_attention.default: _attention,
    aten.embedding.default: _lookup,
    aten.cross_entropy_loss.default: _cross_entropy,
}


def _linear(source: Any, weight: Any, bias: Any = None) -> Any:
    rows, matrix = source.reshape(-1, source.shape[-1]), weight.reshape(-1, weight.shape[-1]).t()
    result = torch.mm(rows, matrix) if bias is None else torch.addmm(bias, rows, matrix)
    return result.view(*source.shape[:-1], *weight.shape[:-1])


def _dropout(source: Any, rate: float, training: bool) -> Any:
    return torch.native_dropout(source, rate, True)[0] if training and rate else source


def _rms_norm(source: Any, shape: Any, weight: Any = None, eps: float | None = None) -> Any:
    return torch.native_layer_norm(source, shape, weight, None, eps or 0.0)[0]


REWRITES: dict[Any, Callable[..., Any]] = {
    aten.linear.default: _linear,
    aten.dropout.default: _dropout,
    aten.rms_norm.default: _rms_norm,
    aten.mv.default: lambda matrix, vector: torch.mm(matrix, vector[:, None])[:, 0],
    aten.dot.default: lambda left, right: (left * right).sum(),
}
"""These are traced as other calls that cost and save the same."""
