"""FP8 never promotes: what to tell the author of an op that expected it to."""

from __future__ import annotations

import re
from collections.abc import Iterable

from stridewise.dtypes import FLOAT8_FORMATS, DType, boolean, f32
from stridewise.ir.named import KINDS
from stridewise.mlir.syntax.types import Type

_OF_ONE_TYPE = re.compile(
    rf"arith\.(?:add|sub|mul|div|rem|max|min|neg|cmp|select)\w*|math\.(?!fpowi)\w+"
    rf"|linalg\.(?:elementwise|softmax|{'|'.join(KINDS)})|tensor\.concat"
)


def promotion_in(name: str, dtypes: Iterable[DType]) -> str | None:
    """Why the op `name` was refused, if that is for mixing FP8 with another of `dtypes`."""
    numbers = set(dtypes) - {boolean}
    float8 = min(numbers & FLOAT8_FORMATS.keys(), key=str, default=None)
    if not (float8 and len(numbers) > 1 and _OF_ONE_TYPE.fullmatch(name)):
        return None
    other = min(numbers - {float8}, key=str)
    wide = other if other.is_float and other not in FLOAT8_FORMATS else f32
    source, partner, target = (Type.of(x, None) for x in (float8, other, wide))
    return (
        f"it would promote {source} to go with {partner}. "
        f"Cast the FP8 value first, as in arith.extf %x : {source} to {target}"
    )
