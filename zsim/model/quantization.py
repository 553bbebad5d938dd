"""Frozen weights as bitsandbytes packs them: their widths, and the scales kept beside them."""

import math

NF4, NF4_DOUBLE, INT8 = "nf4", "nf4 with quantized scales", "int8"
PACKED_WIDTHS = {NF4: 0.5, NF4_DOUBLE: 0.5, INT8: 1.0}
"""Bytes per element of the parameter itself, which is all that a framework shards."""

_BLOCK, _BLOCK_OF_SCALES = 64, 256
_SCALE = 4
_CODE_BOOK, _CODE_BOOK_OF_SCALES = 16 * _SCALE, 256 * _SCALE


def scale_bytes(shape: tuple[int, ...], dtype: str | None) -> int:
    """What a matrix needs besides its packed elements. None for a float."""
    blocks = -(-math.prod(shape) // _BLOCK)
    if dtype == NF4:
        return blocks * _SCALE + _CODE_BOOK
    if dtype == NF4_DOUBLE:  # One byte for each scale, their own scales, and their mean.
        outer = -(-blocks // _BLOCK_OF_SCALES)
        return blocks + (outer + 1) * _SCALE + _CODE_BOOK + _CODE_BOOK_OF_SCALES
    return shape[0] * _SCALE if dtype == INT8 else 0
