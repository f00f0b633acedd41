"""The formats that matrices can be quantized to. Each is one row of `FORMATS`.

A weight is `(decode(code) - zero_point) * scale`. The weights of a block, which runs along the
summed dimensions (K), share one scale and one zero point. Quantizing takes two steps: `fit` chooses
those, and `nearest` rounds.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from stridewise.dtypes import F16_BITS_LIMIT, FLOAT8_FORMATS, Array, DType, bf16, f16, f32, i8, u8
from stridewise.errors import InputError
from stridewise.weights import nibbles
from stridewise.weights.rotation import rotated, rotated_dim

SHORTEST_ROW = 16
"""In a shorter row, such as a depthwise filter, the scale would use up what the codes save."""
_FEWEST_CHANNELS = 8
_MASK_VALUE = 2.0**127
"""The `finfo.min` of a mask is at least this large, and rounding could make it infinite."""
_THREADS = 4
_SLAB = 1 << 17
"""About this many weights are quantized at a time, so that the temporaries stay in cache."""
_STRETCHES = (0.84, 0.89, 0.94, 0.99, 1.04, 1.1)
"""Where a search tries a block's peak, as shares of the level that is farthest from zero."""
_SENSITIVE_SHARE = 1 / 11
"""How many of the weights of a model's 4-bit factors may have 8 bits instead."""
_LAST_LAYERS, _LAST_LAYERS_HARM = 3, 10
"""No later layer makes up for the errors of the last few, which do this many times the harm."""


class Quantized(NamedTuple):
    """NumPy arrays or torch tensors of one rank. Each scale covers an even share of each axis."""

    codes: Any
    scales: Any = None
    zero_points: Any = None


class Grid(NamedTuple):
    """The scale and the zero point of each block, in f32. They broadcast against the blocks."""

    scales: Any = None
    zero_points: Any = None


@dataclass(frozen=True)
class WeightFormat:
    name: str
    bits: int
    """The bits of one code. It takes an element of type `codes`, or half of one (`nibbles`)."""
    codes: DType
    fit: Callable[[WeightFormat, Array, tuple[int, ...]], Grid | None]
    """Chooses the grid for f32 weights, of which each block spans the given axes. It keeps those
    axes with size 1. It returns None if the format would lose the weights' range."""
    blocks: tuple[int, ...] = ()
    """The lengths of a block, best first. A row that none of them divides is a single block."""
    scales: DType | None = None
    zero_points: DType | None = None
    decode: Callable[[Any], Any] = lambda code: code
    """Maps a code to its level, for IR nodes as well as for tensors. Codes are given in f32,
    except that 4-bit ones may be given in i8, which must hold their levels too."""
    encode: Callable[[Array], Array] = lambda level: level
    """The inverse of `decode`: rounding its result gives the code of the nearest level."""
    is_rotated: bool = False
    """Whether the codes stand for the matrix after a `rotation` of its first summed dimension."""

    @property
    def is_packed(self) -> bool:
        return self.bits < self.codes.bits

    def block_shape(self, shape: Sequence[int], k_dims: Collection[int]) -> list[int] | None:
        """A block's size along each dimension, or None if the format does not suit the shape."""
        lengths = [size if dim in k_dims else 1 for dim, size in enumerate(shape)]
        row = math.prod(lengths)
        if 0 in shape or row < SHORTEST_ROW:
            return None
        # A filter with so few channels is a small one, and at a network's input the most sensitive.
        if self.is_rotated and shape[rotated_dim(shape, k_dims)] < _FEWEST_CHANNELS:
            return None
        if self.is_packed and (row not in lengths or row % nibbles.WORD):
            return None
        if row in lengths:  # A row that spans several dimensions is not divided.
            lengths[lengths.index(row)] = next((n for n in self.blocks if row % n == 0), row)
        return lengths

    def grid(self, blocks: Array, axes: tuple[int, ...]) -> Grid | None:
        """What `fit` chooses, with its scales rounded as they will be stored."""
        grid = self.fit(self, blocks, axes)
        if grid and self.scales:
            return grid._replace(scales=grid.scales.astype(self.scales.numpy).astype(np.float32))
        return grid

    def nearest(self, weights: Array, grid: Grid) -> Array:
        """The code of the level that is nearest to each weight, not yet packed."""
        levels = weights if grid.scales is None else weights / grid.scales
        levels = levels if grid.zero_points is None else levels + grid.zero_points
        return self.nearest_to_level(levels).astype(self.codes.numpy)

    def nearest_to_level(self, levels: Array) -> Array:
        """Codes in f32. Those of a float type are left for the cast to round."""
        codes = self.encode(levels)
        if self.codes.is_float:
            greatest = float(self.codes.finfo.max)
            return codes.clip(-greatest, greatest)
        greatest = min(int(self.codes.extremes[1]), 2**self.bits - 1)
        return np.rint(codes).clip(max(int(self.codes.extremes[0]), -greatest), greatest)

    def stored(self, codes: Array, grid: Grid, k_dims: Collection[int]) -> Quantized:
        """The arrays that are stored for a matrix of codes, and a grid of the same rank."""
        if self.is_packed:
            codes = nibbles.pack(codes, nibbles.packed_dim(codes.shape, k_dims))
        return Quantized(
            np.ascontiguousarray(codes),
            self.scales and grid.scales.astype(self.scales.numpy),
            self.zero_points and grid.zero_points.astype(self.zero_points.numpy),
        )

    def quantize(self, matrix: Array, k_dims: Collection[int]) -> Quantized | None:
        """`k_dims` are the summed dimensions. A matrix that is better left alone gives None."""
        if not (lengths := self.block_shape(matrix.shape, k_dims)):
            return None
        if not self.scales:
            peaks = np.array([_magnitudes(slab).max() for slab in _slabs(matrix, 0)])
            if self.grid(peaks, ()) is None:
                return None
            return Quantized(matrix.astype(self.codes.numpy, order="C", copy=False))
        if not (others := [dim for dim in range(matrix.ndim) if dim not in k_dims]):
            return self._quantize_slab(matrix, lengths, k_dims)
        dim = max(others, key=matrix.shape.__getitem__)
        whole, start = None, 0
        for slab in _slabs(matrix, dim):
            if not (part := self._quantize_slab(slab, lengths, k_dims)):
                return None
            whole = whole or Quantized(*(_with_size(x, dim, matrix.shape[dim]) for x in part))
            for into, array in zip(whole, part):
                if array is not None:
                    into.swapaxes(0, dim)[start : start + slab.shape[dim]] = array.swapaxes(0, dim)
            start += slab.shape[dim]
        return whole

    def _quantize_slab(
        self, slab: Array, lengths: Sequence[int], k_dims: Collection[int]
    ) -> Quantized | None:
        if self.is_rotated:
            slab = rotated(slab, rotated_dim(slab.shape, k_dims))
        counts = [size // length for size, length in zip(slab.shape, lengths)]
        with np.errstate(over="ignore"):
            blocks = slab.astype(np.float32, copy=False).reshape(_interleaved(counts, lengths))
        if not (grid := self.grid(blocks, tuple(range(1, blocks.ndim, 2)))):
            return None
        codes = self.nearest(blocks, grid).reshape(slab.shape)
        return self.stored(
            codes, Grid(*(x if x is None else x.reshape(counts) for x in grid)), k_dims
        )

    def dequantize(self, quantized: Quantized) -> Any:
        """The weights that `quantized` stands for, still rotated. It must be unpacked, in f32."""
        return scaled(quantized._replace(codes=self.decode(quantized.codes)))


def scaled(quantized: Quantized) -> Any:
    """The weights, given their levels in place of their codes. All the arrays must be in f32."""
    levels, scales, zero_points = quantized
    if scales is None:
        return levels
    lengths = [size // count for size, count in zip(levels.shape, scales.shape)]
    blocks = levels.reshape(_interleaved(scales.shape, lengths))
    per_block = _interleaved(scales.shape, [1] * len(lengths))
    if zero_points is not None:
        blocks = blocks - zero_points.reshape(per_block)
    return (blocks * scales.reshape(per_block)).reshape(levels.shape)


def _slabs(matrix: Array, dim: int) -> Iterator[Array]:
    step = max(_SLAB * matrix.shape[dim] // matrix.size, 1)
    for start in range(0, matrix.shape[dim], step):
        yield matrix[(slice(None),) * dim + (slice(start, start + step),)]


def _with_size(like: Array | None, dim: int, size: int) -> Array | None:
    if like is None:
        return None
    return np.empty((*like.shape[:dim], size, *like.shape[dim + 1 :]), like.dtype)


def _magnitudes(slab: Array) -> Array:
    with np.errstate(over="ignore"):
        return np.abs(slab.astype(np.float32, copy=False))


def _interleaved(counts: Sequence[int], lengths: Sequence[int]) -> list[int]:
    return [size for pair in zip(counts, lengths) for size in pair]


def _by_rounding(row: WeightFormat, blocks: Array, axes: tuple[int, ...]) -> Grid | None:
    peak, limits = max(blocks.max(), -blocks.min()), row.codes.finfo
    fits = peak == 0 or float(limits.tiny) <= peak <= float(limits.max)
    return Grid() if fits else None


def _by_peak(row: WeightFormat, blocks: Array, axes: tuple[int, ...]) -> Grid | None:
    """Symmetric quantization: each block's largest magnitude becomes the greatest code."""
    peaks = np.abs(blocks).max(axes, keepdims=True)
    if not (peaks < _MASK_VALUE).all():
        return None
    greatest = float(row.codes.finfo.max if row.codes.is_float else row.codes.extremes[1])
    if greatest >= F16_BITS_LIMIT:  # Half the range keeps `fits_f16` true.
        greatest /= 2
    return Grid(np.maximum(peaks / np.float32(greatest), np.finfo(np.float32).tiny))


def _by_search(row: WeightFormat, blocks: Array, axes: tuple[int, ...]) -> Grid | None:
    """Try several scales, refit each to its codes by least squares, and keep the best.

    There is a level more below zero than above, so a scale's sign puts the block's peak there.
    """
    shape = [1 if dim in axes else size for dim, size in enumerate(blocks.shape)]
    # With a block to each column, NumPy's sums are sums of whole rows.
    x = np.moveaxis(blocks, axes, range(len(axes))).reshape(-1, math.prod(shape)).copy()
    low, high = x.min(0), x.max(0)
    peaks = np.where(high > -low, high, low)
    if not (np.abs(peaks) < _MASK_VALUE).all():
        return None
    tiny = np.finfo(np.float32).tiny
    x /= np.where(peaks == 0, 1, peaks)
    # Large weights tend to meet large activations, so their errors count for more.
    importance = x * x
    importance += importance.mean(0)
    best, most = np.zeros_like(peaks), np.zeros_like(peaks)
    magnitudes, steps = np.abs(x), np.empty_like(x)
    farthest = np.add(x > 0, np.float32(11))  # Steps count from 4. The peak's side has one more.
    weighted = importance * magnitudes
    for stretch in _STRETCHES:
        # This is `_bell_code` and `_bell_level` on magnitudes, in place: it takes most of the time.
        np.multiply(magnitudes, stretch * -_bell_level(0), out=steps)
        np.sqrt(np.add(steps, 15.75, out=steps), out=steps)
        np.minimum(np.rint(steps, out=steps), farthest, out=steps)
        levels = np.subtract(np.square(steps, out=steps), 16, out=steps)
        overlap = np.einsum("ij,ij->j", levels, weighted)
        scales = overlap / np.maximum(np.einsum("ij,ij,ij->j", levels, levels, importance), 1)
        explained = scales * overlap
        best, most = np.where(explained > most, scales, best), np.maximum(explained, most)
    best *= -peaks
    return Grid(np.where(np.abs(best) < tiny, tiny, best).reshape(shape))


def _bell_level(code: Any) -> Any:
    """From -128 to 105, and closest together around 0, where most weights are.

    The square error for bell-shaped weights is three quarters of what even levels leave.
    """
    step = code - 8
    return step * (abs(step) + 8)


def _bell_code(level: Array) -> Any:
    # Midway between two levels lies 1/4 above the parabola, which makes 15.75 of its 16.
    return np.copysign(np.sqrt(np.abs(level) + 15.75) - 4, level) + 8


_BLOCKS = (64, 96, 80, 48, 32)
_SHORT_BLOCKS = (32, 40, 48, 24, 56, 16, 8)

FORMATS = [
    *(WeightFormat(fp8.name, 8, fp8, _by_peak, _BLOCKS, scales=f32) for fp8 in FLOAT8_FORMATS),
    WeightFormat("int8", 8, i8, _by_peak, _BLOCKS, scales=f32),
    WeightFormat("int4", 4, u8, _by_search, _SHORT_BLOCKS, bf16, None, _bell_level, _bell_code),
    WeightFormat("bfloat16", 16, bf16, _by_rounding),
    WeightFormat("float16", 16, f16, _by_rounding),
]

ROTATED_INT8 = WeightFormat("rotated_int8", 8, i8, _by_peak, scales=f32, is_rotated=True)
"""What `compute="int8"` multiplies by. With one scale for a row, a whole sum stays in integers."""

LINEAR_INT4 = WeightFormat(
    "linear_int4", 4, u8, lambda *_: None, (), f32, None, lambda x: x - 8, lambda x: x + 8
)
"""What checkpoints hold. They bring their own blocks, type of scale and zero points."""

COMPUTE_TYPES = {"int8": i8, "bfloat16": bf16}


class Matrix(NamedTuple):
    """A weight that may be quantized, and how its model uses it."""

    data: Array
    k_dims: tuple[int, ...]
    """The dimensions that are summed over."""
    is_factor: bool
    is_table: bool


class Storage(NamedTuple):
    """The formats of a model's matrices. None leaves them as they are."""

    factors: WeightFormat | None
    tables: WeightFormat | None
    """For the embeddings that are not tied to a factor of a product."""
    sensitive: WeightFormat | None = None
    """For the factors that their own format does not suit, or would cost too much accuracy."""

    @staticmethod
    def of(weights: object, compute: object) -> Storage:
        """What the two options ask for. A factor is stored no wider than it is multiplied."""
        if (narrow := find_format(weights)) and narrow.is_packed:
            wider = Storage.of("int8", compute)
            return Storage(narrow, wider.tables, wider.factors)
        if not (dtype := find_compute(compute)):
            return Storage(find_format(weights), find_format(weights))
        default = find_format(dtype.name)
        stored = default if weights is None else find_format(weights)
        if stored and stored is not default and stored.bits <= 8:
            return Storage(stored, stored)
        return Storage(ROTATED_INT8 if dtype == i8 else default, stored)

    def formats(self, matrices: Sequence[Matrix]) -> list[WeightFormat | None]:
        """The format for each of a model's matrices, given in the order in which they run."""
        chosen = [self.factors if x.is_factor else self.tables for x in matrices]
        if not (self.factors and self.sensitive):
            return chosen
        suited = {
            i: x.data
            for i, x in enumerate(matrices)
            if not x.is_table and self.factors.block_shape(x.data.shape, x.k_dims)
        }
        narrow = suited.keys() - _most_sensitive(suited)
        return [
            self.sensitive if x.is_factor and i not in narrow else row
            for i, (x, row) in enumerate(zip(matrices, chosen))
        ]


def _most_sensitive(matrices: Mapping[int, Array]) -> Iterator[int]:
    """The matrices that gain the most from 8 bits for the bytes that it costs, within the budget.

    A small layer's rounding does about as much harm as a large one's. Outliers break ties.
    """
    last = [*matrices][-_LAST_LAYERS:]

    def cost(i: int) -> float:
        return matrices[i].size / (_LAST_LAYERS_HARM if i in last else 1)

    budget = _SENSITIVE_SHARE * sum(x.size for x in matrices.values())
    for _, group in itertools.groupby(sorted(matrices, key=cost), cost):
        equals = [i for i in group if matrices[i].size <= budget]
        if sum(matrices[i].size for i in equals) > budget:  # Only then is it worth reading them.
            equals.sort(key=lambda i: -_crest(matrices[i]))
        for i in equals:
            if matrices[i].size <= budget:
                budget -= matrices[i].size
                yield i


def _crest(matrix: Array) -> float:
    """How many times the mean magnitude the greatest is."""
    with np.errstate(all="ignore"):
        slabs = map(_magnitudes, _slabs(matrix, 0))
        peaks, sums = np.array([(x.max(), x.sum()) for x in slabs]).T
        return float(np.nan_to_num(peaks.max() / sums.sum() * matrix.size))


def _type_name(option: object) -> str:
    return getattr(option, "__name__", str(option)).removeprefix("torch.")


def find_compute(compute: object) -> DType | None:
    """The type that a `compute` option names, directly or by a dtype of torch or NumPy."""
    name = _type_name(compute)
    if compute is None or name == "float32":
        return None
    if name not in COMPUTE_TYPES:
        choices = ", ".join(COMPUTE_TYPES)
        raise InputError(f"compute cannot be {compute!r}. Choose from: {choices}.")
    return COMPUTE_TYPES[name]


def stored_format(name: str) -> WeightFormat:
    """The format with this name, which need not be one that `weights` takes."""
    return next(row for row in (*FORMATS, ROTATED_INT8, LINEAR_INT4) if row.name == name)


def find_format(weights: object) -> WeightFormat | None:
    """The format that a `weights` option names, directly or by a dtype of torch or NumPy."""
    name = _type_name(weights)
    if weights is None or name == "float32":
        return None
    for row in FORMATS:
        if row.name == name:
            return row
    choices = ", ".join(row.name for row in FORMATS)
    raise InputError(f"Weights cannot be stored as {weights!r}. Choose from: {choices}.")


def quantize_all(
    jobs: Iterable[tuple[WeightFormat, Array, Collection[int]]],
) -> list[Quantized | None]:
    """`WeightFormat.quantize` of each format, matrix and summed dimensions, on several threads."""
    with ThreadPoolExecutor(_THREADS) as threads:
        return [*threads.map(lambda job: WeightFormat.quantize(*job), jobs)]


def fits_f16(data: Array, dtype: DType) -> bool:
    """Whether `data` is FP8 that kernels can widen by moving its bits into an f16.

    It must have no NaN, no infinity and no magnitude from `F16_BITS_LIMIT` up.
    """
    if dtype not in FLOAT8_FORMATS:
        return False
    codes = data.view(np.uint8)
    peak = np.array((codes & 0x7F).max(initial=0), np.uint8).view(dtype.numpy)
    has_unsigned_nan = FLOAT8_FORMATS[dtype].nan == 0x80 and (codes == 0x80).any()
    return float(peak) < F16_BITS_LIMIT and not has_unsigned_nan
