"""Where published checkpoints keep their codes and scales, and which elements each scale covers.

In every layout the weight is the code, less any zero point, times the scale, even where that is
called an inverse.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import NamedTuple

import torch

from stridewise.coords import MAX_SIZE
from stridewise.errors import InputError, UnsupportedError
from stridewise.frontend.promotion import TORCH_FLOAT8
from stridewise.hf.checkpoint_schemes import Scheme
from stridewise.weights.formats import Quantized

Tensors = dict[str, torch.Tensor]

_SCALES = ("weight_scale_inv", "weight_scale", "qscale_weight")
_FOR_WEIGHTS = {
    *(*_SCALES, "weight_global_scale", "weight_zero_point"),
    *("weight_packed", "weight_shape", "weight_g_idx"),
}
_FOR_ACTIVATIONS = {
    *("activation_scale", "input_scale_ub", "kv_scale", "qscale_act"),
    *(f"{x}_{y}" for x in ("input", "output", "q", "k", "v") for y in ("scale", "zero_point")),
}
"""Activations, keys and values stay in f32, so nothing needs these."""
_PACKED_BITS = (4, 8)


class Coded(NamedTuple):
    """A quantized matrix or stack of them, with a scale and a zero point for each block."""

    arrays: Quantized
    shape: tuple[int, ...]
    scheme: Scheme
    assumes_rows_are_outputs: bool = False
    """Whether the scales were a list, which cannot say along which axis it runs."""

    @property
    def bits(self) -> int:
        return self.scheme.bits

    @property
    def dtype(self) -> torch.dtype:
        """The type of the codes once they are unpacked."""
        dtype: torch.dtype = self.arrays.codes.dtype
        return dtype if self.scheme.is_float else torch.int8

    def unpacked(self) -> Quantized:
        """With an element for each code, and scales that all cover as much of one row."""
        codes, *grid = self.arrays
        if codes.dtype is torch.int32:
            codes = _unpacked(codes, self.bits, self.shape[1])
        return Quantized(codes, *(x if x is None else self._evenly(x) for x in grid))

    def transposed(self) -> Coded:
        """A stack with its matrices transposed. Nothing is copied."""
        arrays = Quantized(*(x if x is None else x.mT for x in self.arrays))
        height, width = self.scheme.block
        return Coded(arrays, arrays.codes.shape, self.scheme._replace(block=(width, height)))

    def _evenly(self, grid: torch.Tensor) -> torch.Tensor:
        """A row's last block may be short, so each is repeated at a length that divides both."""
        (height, width), (rows, columns) = _block(self.scheme, self.shape), self.shape[-2:]
        by_row = grid.repeat_interleave(height, -2)[..., :rows, :]
        starts = torch.arange(0, columns, math.gcd(width, columns))
        return by_row[..., starts // width].contiguous()


def is_coded(name: str, tensor: torch.Tensor) -> bool:
    """Whether a tensor would be wrong if it were simply converted to f32."""
    return _is_narrow_float(tensor) or _is_codes(name, tensor)


def scales_weights(name: str) -> bool:
    """Whether a tensor is named like a scale, and not like one for activations."""
    return "scale" in _last(name) and not _is_for_activations(name)


def take_matrices(tensors: Tensors, schemes: Collection[Scheme]) -> dict[str, Coded]:
    """Remove the quantized weights from `tensors`, with all that describes them.

    Any layer may have been left unquantized, and its tensors tell which of the schemes is its own.
    """
    names = [name for name, x in tensors.items() if _is_codes(name, x)]
    matrices = {x.removesuffix("_packed"): _take_matrix(tensors, x, schemes) for x in names}
    for name in [*tensors]:
        if _is_for_activations(name):
            del tensors[name]
        elif _is_narrow_float(tensors[name]) or _last(name) in _FOR_WEIGHTS or name in matrices:
            raise UnsupportedError(f"'{name}' is not part of a plain FP8 or integer matrix.")
    return matrices


def _last(name: str) -> str:
    return name.rpartition(".")[2]


def _is_for_activations(name: str) -> bool:
    """That of a stack is named after it, as `down_proj_activation_scale` is."""
    return _last(name).rpartition("_proj_")[2] in _FOR_ACTIVATIONS


def _is_narrow_float(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.itemsize == 1


def _is_codes(name: str, tensor: torch.Tensor) -> bool:
    if tensor.dtype not in (*TORCH_FLOAT8, torch.int8, torch.uint8):
        return _last(name) == "weight_packed"
    is_stack = tensor.dim() == 3 and "scale" not in _last(name)
    return is_stack or _last(name) in ("weight", "weight_packed")


def _take_matrix(tensors: Tensors, name: str, schemes: Collection[Scheme]) -> Coded:
    codes, stem = tensors.pop(name), name.removesuffix("_packed")
    is_float, is_packed = codes.dtype in TORCH_FLOAT8, name != stem
    kind = "FP8" if is_float else "integers"
    if codes.dtype is torch.uint8 and not is_packed:
        raise UnsupportedError(f"'{name}' is in uint8, which does not tell what its codes mean.")
    if codes.dim() not in ((2, 3) if is_float else (2,)) or not codes.numel():
        raise UnsupportedError(f"'{name}' is in {kind}, but is not a matrix.")
    shape: tuple[int, ...] = tuple(codes.shape)
    if not (schemes := [x for x in schemes if x.is_float == is_float]):
        raise InputError(f"'{name}' is in integers, but config.json declares no such weights.")
    if is_packed:
        shape, schemes = _packed_shape(name, codes, tensors.pop(stem + "_shape", None), schemes)
    elif is_float:
        _check_codes(name, codes)
    options = _scale_names(stem)
    if not (scale_name := next(filter(tensors.__contains__, options), None)):
        raise InputError(f"'{name}' is in {kind}, but has no scale: one of {options}.")
    scales = _decoded(scale_name, tensors.pop(scale_name))
    scheme = (_scheme_of if len(shape) == 2 else _stack_scheme)(scale_name, scales, shape, schemes)
    _check_order(stem + "_g_idx", tensors, _block(scheme, shape)[1], shape[-1])
    zero_points = _take_zero_points(tensors, stem + "_zero_point", scheme, shape, is_packed)
    counts = scheme.counts(shape)
    is_list = scales.dim() < len(shape) and counts[-2] > 1
    return Coded(Quantized(codes, scales.reshape(counts), zero_points), shape, scheme, is_list)


def _scale_names(name: str) -> list[str]:
    if _last(name) != "weight":
        return [name + "_scale_inv", name + "_scale"]
    return [name.removesuffix("weight") + x for x in (*_SCALES, "scale")]


def _packed_shape(
    name: str, words: torch.Tensor, sizes: torch.Tensor | None, schemes: Collection[Scheme]
) -> tuple[tuple[int, int], list[Scheme]]:
    """The shape of the matrix in `words`, and the schemes whose codes would fill them."""
    if words.dtype is not torch.int32:
        raise UnsupportedError(f"'{name}' is packed in {words.dtype}, and not in int32.")
    if sizes is None or sizes.shape != (2,) or sizes.is_floating_point():
        raise InputError(f"'{name}' needs a weight_shape of two integers beside it.")
    rows, columns = sizes.tolist()
    fitting = [x for x in schemes if (rows, _words(columns, x.bits)) == words.shape]
    if len(bits := {x.bits for x in fitting}) != 1:
        raise InputError(
            f"'{name}' has shape {[*words.shape]}, which does not tell the bits of a matrix of "
            f"{[rows, columns]}. config.json declares {sorted({x.bits for x in schemes})}."
        )
    if not bits.issubset(_PACKED_BITS):
        raise UnsupportedError(f"'{name}' has codes of {bits.pop()} bits: {_PACKED_BITS} can load.")
    return (rows, columns), fitting


def _scheme_of(
    name: str, scales: torch.Tensor, shape: tuple[int, ...], schemes: Collection[Scheme]
) -> Scheme:
    """The scheme that gives a matrix such `scales`. Of several alike, the one that asks least."""
    counts = tuple(scales.shape)
    if len(counts) < len(shape):  # One for each matrix, or for each row, may have no more axes.
        counts += (1,) * (len(shape) - len(counts))
    fitting = [x for x in schemes if x.counts(shape) == counts]
    # Groups of integers are never cut short, so one that divides the rows is the true one.
    whole = [x for x in fitting if not x.is_float and shape[-1] % _block(x, shape)[1] == 0]
    if len({_block(x, shape) for x in whole or fitting}) != 1:
        raise InputError(
            f"'{name}' has shape {[*scales.shape]}. For a matrix of {[*shape]} it must have one "
            "scale for each block of a size that config.json alone gives it: "
            f"{sorted({_block(x, shape) for x in schemes})}."
        )
    return max(whole or fitting, key=lambda x: (x.is_symmetric, x.bits))


def _stack_scheme(
    name: str, scales: torch.Tensor, shape: tuple[int, ...], schemes: Collection[Scheme]
) -> Scheme:
    """As `_scheme_of`. A matrix may be a gate and an up projection that were quantized apart."""
    if not (schemes := [x for x in schemes if x.has_stacks]):
        raise UnsupportedError(
            f"'{name}' scales a stack of matrices, which only the methods 'fp8' and 'mxfp8' may."
        )
    if shape[1] % 2 == 0 and scales.shape[1:] in ((2,), (2, 1)):
        schemes.append(Scheme((shape[1] // 2, MAX_SIZE)))
    scheme = _scheme_of(name, scales, shape, schemes)
    for size, length, count in zip(shape[1:], scheme.block, scheme.counts(shape)[1:]):
        if size % length and size % 2 == count % 2 == 0:
            raise UnsupportedError(
                f"'{name}' does not tell whether the blocks of {[*scheme.block]} start again in "
                f"the middle of each matrix of {[*shape[1:]]}, so it cannot be loaded."
            )
    return scheme


def _block(scheme: Scheme, shape: tuple[int, ...]) -> tuple[int, int]:
    return min(scheme.block[0], shape[-2]), min(scheme.block[1], shape[-1])


def _check_order(name: str, tensors: Tensors, width: int, columns: int) -> None:
    """Drop a table of each column's group, if it is unset or says what the shapes do."""
    if (groups := tensors.pop(name, None)) is None or (groups == -1).all():
        return
    if not torch.equal(groups.long(), torch.arange(columns) // width):
        raise UnsupportedError(
            f"'{name}' scatters each group over its row, as actorder='group' does, which cannot "
            "be loaded. Quantize with actorder='weight'."
        )


def _take_zero_points(
    tensors: Tensors, name: str, scheme: Scheme, shape: tuple[int, ...], is_packed: bool
) -> torch.Tensor | None:
    *_, rows, groups = counts = scheme.counts(shape)
    if (found := tensors.pop(name, None)) is None:
        if scheme.is_symmetric:
            return None
        raise InputError(f"The checkpoint lacks the tensor '{name}', which its scheme asks for.")
    # Those of rows and of groups are packed too, but along the columns.
    in_words = is_packed and found.dtype is torch.int32 and scheme.block[0] == 1
    if in_words and found.shape == (_words(rows, scheme.bits), groups):
        found = _unpacked(found.T, scheme.bits, rows).T
    elif in_words or (
        found.shape != counts and (found.dim() > 1 or found.numel() != rows * groups)
    ):
        raise InputError(f"'{name}' has shape {[*found.shape]}, but the scales have {[*counts]}.")
    if not (values := found.float()).any():
        return None
    if scheme.is_float:
        raise UnsupportedError(f"'{name}' is a zero point, which FP8 weights cannot have.")
    if not torch.equal(values, values.to(torch.int8).float()):
        raise InputError(f"The zero points in '{name}' must be integers that fit int8.")
    return values.to(torch.int8).reshape(counts)


def _words(count: int, bits: int) -> int:
    return math.ceil(count * bits / 32)


def _unpacked(words: torch.Tensor, bits: int, columns: int) -> torch.Tensor:
    """The signed codes in rows of words, which hold them as unsigned, from the lowest bits up."""
    codes = words.contiguous().view(-1).view(torch.uint8).view(len(words), -1)
    if bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], -1).flatten(1)
    return (codes[:, :columns] - (1 << bits - 1)).view(torch.int8)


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
    if not scales.is_floating_point() or not scales.float().isfinite().all():
        raise InputError(f"The scales in '{name}' must be finite floats.")
    return scales if scales.itemsize == 2 else scales.float()
