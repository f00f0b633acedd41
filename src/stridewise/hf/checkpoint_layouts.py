"""Where published FP8 checkpoints keep their scales, and which elements each scale covers.

In every layout the weight is the code times the scale, even where that is called an inverse.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from stridewise.errors import InputError, UnsupportedError
from stridewise.frontend.promotion import TORCH_FLOAT8
from stridewise.hf.stored import even_scales
from stridewise.weights.formats import Quantized

Block = tuple[int, int]

_METHODS = ("fp8", "compressed-tensors", "fbgemm_fp8")
_SCALES = ("weight_scale_inv", "weight_scale")
_FOR_ACTIVATIONS = {
    *("activation_scale", "input_scale", "input_scale_ub", "input_zero_point", "output_scale"),
    *("q_scale", "k_scale", "v_scale", "kv_scale"),
}
"""Activations stay in f32, so nothing needs these."""


def is_float8(tensor: torch.Tensor) -> bool:
    return tensor.dtype in TORCH_FLOAT8


def take_matrices(
    tensors: dict[str, torch.Tensor], config: Mapping[str, Any]
) -> dict[str, Quantized]:
    """Remove the FP8 weights from `tensors`, with all that describes them.

    `config` is the checkpoint's `quantization_config`. Any layer may have been left unquantized.
    """
    if (method := config.get("quant_method", _METHODS[0])) not in _METHODS:
        raise UnsupportedError(
            f"Checkpoints quantized by {method!r} cannot be loaded: {_METHODS} can."
        )
    if config.get("transform_config"):
        raise UnsupportedError("Checkpoints with a transform_config cannot be loaded.")
    blocks = {*_declared_blocks(config)}
    names = [name for name, x in tensors.items() if is_float8(x) and _last(name) == "weight"]
    matrices = {name: _take_matrix(tensors, name, blocks) for name in names}
    for name in [*tensors]:
        if _last(name) in _FOR_ACTIVATIONS:
            del tensors[name]
        elif is_float8(tensors[name]) or _last(name) in (*_SCALES, "weight_g_idx"):
            raise UnsupportedError(f"'{name}' is not part of a plain FP8 weight of a layer.")
    return matrices


def _last(name: str) -> str:
    return name.rpartition(".")[2]


def _declared_blocks(config: Mapping[str, Any]) -> Iterator[Block]:
    try:
        blocks = []
        if config.get("quant_method") == "fp8":
            blocks.append(config.get("weight_block_size", (128, 128)))
        for group in (config.get("config_groups") or {}).values():
            weights = group.get("weights") or {}
            blocks.append(weights.get("block_structure"))
            if (weights.get("group_size") or 0) > 0:
                blocks.append((1, weights["group_size"]))
        for block in filter(None, blocks):
            height, width = map(int, block.split("x") if isinstance(block, str) else block)
            if min(height, width) < 1:
                raise ValueError(f"a block of {height} by {width}")
            yield height, width
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(f"The quantization_config in config.json is malformed: {error}.") from None


def _take_matrix(tensors: dict[str, torch.Tensor], name: str, blocks: set[Block]) -> Quantized:
    codes, layer = tensors.pop(name), name.removesuffix("weight")
    if codes.dim() != 2 or not codes.numel():
        raise UnsupportedError(f"'{name}' is in FP8, but is not a matrix.")
    _check_codes(name, codes)
    options = [layer + suffix for suffix in _SCALES]
    if not (scale_name := next(filter(tensors.__contains__, options), None)):
        raise InputError(f"'{name}' is in FP8, but has no scale: '{options[0]}' or '{options[1]}'.")
    if (zero := tensors.pop(layer + "weight_zero_point", None)) is not None and zero.float().any():
        raise UnsupportedError(f"'{name}' has a zero point, which FP8 weights cannot have.")
    scales = _decoded(scale_name, tensors.pop(scale_name))
    rows, columns = codes.shape
    counts = (scales.numel(), 1) if scales.dim() < 2 else tuple(scales.shape)
    fitting = {
        (min(height, rows), min(width, columns))
        for height, width in (*blocks, (1, columns), (rows, columns))
        if (-(-rows // height), -(-columns // width)) == counts
    }
    if len(fitting) != 1:
        raise InputError(
            f"'{scale_name}' has shape {[*scales.shape]}. For a matrix of {[rows, columns]} it "
            "must have one scale, one for each row, or one for each block of a size that "
            f"config.json alone gives it: {sorted(blocks) or 'it has none'}."
        )
    return Quantized(codes, even_scales(scales.reshape(counts), fitting.pop(), (rows, columns)))


def _check_codes(name: str, codes: torch.Tensor) -> None:
    """Refuse NaNs and infinities. Counting bytes finds them without an f32 copy."""
    values = torch.arange(256, dtype=torch.uint8).view(codes.dtype).float()
    bits = codes.view(torch.uint8)
    is_bad = (torch.bincount(bits.flatten(), minlength=256) > 0) & ~values.isfinite()
    for code in is_bad.nonzero().flatten().tolist():
        what = "NaN" if values[code].isnan() else "infinity"
        place = (bits == code).nonzero()[0].tolist()
        raise InputError(f"'{name}' holds {what} (code {code:#04x}) at {place}: it is damaged.")


def _decoded(name: str, scales: torch.Tensor) -> torch.Tensor:
    if scales.dtype is torch.uint8:  # Bare exponents, from before files had a type for them.
        scales = scales.view(torch.float8_e8m0fnu)
    if not scales.is_floating_point() or not (scales := scales.float()).isfinite().all():
        raise InputError(f"The scales in '{name}' must be finite floats.")
    return scales
