"""A quantized weight as a module holds it, and its f32 value in ordinary PyTorch ops."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import nn

from stridewise.weights import nibbles
from stridewise.weights.formats import Quantized, scaled, stored_format
from stridewise.weights.rotation import block_length, rotation


def buffer_names(name: str) -> tuple[str, str, str]:
    """Where a module has the fields of the `Quantized` for its weight `name`."""
    return f"{name}_codes", f"{name}_scales", f"{name}_zero_points"


class Codes(NamedTuple):
    quantized: Quantized
    format_name: str
    packed_dim: int

    @property
    def shape(self) -> torch.Size:
        shape, is_packed = self.quantized.codes.shape, stored_format(self.format_name).is_packed
        return torch.Size(nibbles.unpacked_shape(shape, self.packed_dim) if is_packed else shape)

    @property
    def has_rows(self) -> bool:
        """Whether it is a matrix of which each row can be dequantized alone."""
        heights = {len(x) for x in self.quantized if x is not None}
        return self.quantized.codes.dim() == 2 and self.packed_dim == 1 and len(heights) == 1

    def dequantized(self) -> torch.Tensor:
        return self._decoded(self.quantized, lambda x: _unpacked(x, self.packed_dim))

    def rows(self, at: slice | torch.Tensor) -> torch.Tensor:
        """Some rows, if it `has_rows`. This is for eager, and not for a tracer."""
        return self._decoded((x if x is None else x[at] for x in self.quantized), _unpacked_rows)

    def _decoded(
        self, quantized: Iterable[Any], unpacked: Callable[[torch.Tensor], torch.Tensor]
    ) -> torch.Tensor:
        row, (codes, *grid) = stored_format(self.format_name), quantized
        codes = unpacked(codes) if row.is_packed else codes.float()
        arrays = row.decode(codes), *grid
        wide = Quantized(
            *(x if x is None or x.dtype is torch.float32 else x.float() for x in arrays)
        )
        weight: torch.Tensor = scaled(wide)
        if not row.is_rotated:
            return weight
        shared = (dim for dim, count in enumerate(wide.scales.shape) if count != weight.shape[dim])
        return _unrotated(weight, next(shared))


def _unpacked(packed: torch.Tensor, dim: int) -> torch.Tensor:
    """The 4-bit codes in the bytes `packed`, in int8."""
    shifts = torch.arange(0, 8, 4, dtype=torch.uint8).view(2, *[1] * (packed.ndim - dim))
    codes: torch.Tensor = nibbles.nibble(
        packed.view(nibbles.in_words(packed.shape, dim, 1)), shifts
    )
    return codes.to(torch.int8).reshape(nibbles.unpacked_shape(packed.shape, dim))


def _unpacked_rows(packed: torch.Tensor) -> torch.Tensor:
    """As `_unpacked` along rows, but a word at a time, which PyTorch does several times sooner."""
    words = packed.contiguous().view(torch.int32)
    return (torch.stack([words, words >> 4], -1) & 0x0F0F0F0F).view(torch.int8).flatten(1)


def _unrotated(weight: torch.Tensor, dim: int) -> torch.Tensor:
    if (length := block_length(weight.shape[dim])) == 1:
        return weight
    blocks = weight.movedim(dim, -1).unflatten(-1, (-1, length))
    with torch.autocast("cpu", enabled=False):
        product = nn.functional.linear(blocks, torch.from_numpy(rotation(length)))
    return product.flatten(-2).movedim(-1, dim).contiguous()
