"""The `quantization_config` of a config.json."""

from collections.abc import Mapping
from typing import Any

from zsim.model.quantization import INT8, NF4, NF4_DOUBLE
from zsim.schema import Positive, parse_value

_FLOATS = ("fp8", "fbgemm_fp8", "mxfp4", "nvfp4", "modelopt")
"""Formats that have no backward, so that they are widened for training."""
_BY_BITS = {4: NF4, 8: INT8}


def read_quantization(config: Mapping[str, Any]) -> tuple[str | None, list[str]]:
    """The dtype of those linear layers that stay frozen, if they stay packed; and notes."""
    stated = config.get("quantization_config") or config.get("quantization")
    if not stated:
        return None, []
    stated = stated if isinstance(stated, Mapping) else {}
    method = str(stated.get("quant_method") or "an unnamed method").strip().lower()

    def read(kind: Any, *spellings: str) -> Any:
        key = next((key for key in spellings if stated.get(key) is not None), None)
        return key and parse_value(kind, stated[key], f"quantization_config.{key}")

    trained = "A tensor that is trained is taken as unquantized."
    if read(bool, "load_in_8bit", "_load_in_8bit"):
        return INT8, [f"Frozen linear layers are int8, as the config says. {trained}"]
    if read(bool, "load_in_4bit", "_load_in_4bit"):
        dtype = NF4_DOUBLE if read(bool, "bnb_4bit_use_double_quant") else NF4
        return dtype, [f"Frozen linear layers have 4 bits, as the config says. {trained}"]
    bits = read(Positive, "bits", "w_bit")
    if method not in _FLOATS and bits in _BY_BITS:
        return _BY_BITS[bits], [
            f"Frozen linear layers have {bits:g} bits by {method}, which zsim takes as "
            f"{_BY_BITS[bits]}: its scales and kernels differ. {trained}"
        ]
    return None, [
        f"The weights are saved quantized by {method}, and are taken as widened for training; "
        "set frozen_dtype if they stay packed."
    ]
