"""What a checkpoint's `quantization_config` declares, and which declarations can be loaded."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from stridewise.coords import MAX_SIZE
from stridewise.errors import InputError, UnsupportedError

_METHODS = ("fp8", "mxfp8", "compressed-tensors", "fbgemm_fp8")
_BLOCKS = {"fp8": (128, 128), "mxfp8": (1, 32)}
"""The methods that have a `weight_block_size`, and its default."""
_FORMATS = (
    *("int-quantized", "pack-quantized", "naive-quantized", "float-quantized", "mxfp8-quantized"),
    *("mixed-precision", "dense"),
)
_BY_STRATEGY = {"tensor": (MAX_SIZE, MAX_SIZE), "channel": (1, MAX_SIZE)}


class Scheme(NamedTuple):
    """One way in which a checkpoint has quantized matrices."""

    block: tuple[int, int]
    """The most rows and columns that share a scale."""
    is_float: bool = True
    bits: int = 8
    is_symmetric: bool = True
    has_stacks: bool = False
    """Whether the experts may be in one tensor. Other methods arrange its scales otherwise."""

    def counts(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of the scales of a matrix, or of a stack of them."""
        *stack, rows, columns = shape
        return *stack, -(-rows // self.block[0]), -(-columns // self.block[1])


def declared_schemes(configs: Iterable[Mapping[str, Any]]) -> set[Scheme]:
    """FP8 with a scale for the tensor or for each row needs no declaration."""
    schemes = {*map(Scheme, _BY_STRATEGY.values())}
    try:
        for config in configs:
            _refuse_unknown(config)
            schemes.update(_schemes(config))
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(f"The quantization_config in config.json is malformed: {error}.") from None
    return schemes


def _refuse_unknown(config: Mapping[str, Any]) -> None:
    if (method := config.get("quant_method", _METHODS[0])) not in _METHODS:
        raise UnsupportedError(
            f"Checkpoints quantized by {method!r} cannot be loaded: {_METHODS} can."
        )
    if (kind := config.get("expert_dtype") or "fp8") != "fp8":
        raise UnsupportedError(f"Checkpoints with an expert_dtype of {kind!r} cannot be loaded.")
    for key in ("transform_config", "moe_sparsity_config"):
        if config.get(key):
            raise UnsupportedError(f"Checkpoints with a {key} cannot be loaded.")
    # A dense matrix holds its zeros like any other weights.
    if (form := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise UnsupportedError(f"Checkpoints with a sparsity_config of {form!r} cannot be loaded.")
    for part in (config, *_groups(config)) if method == "compressed-tensors" else ():
        if (form := part.get("format") or "dense") not in _FORMATS:
            raise UnsupportedError(
                f"Checkpoints in the format {form!r} cannot be loaded: {_FORMATS} can."
            )


def _groups(config: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    return [*(config.get("config_groups") or {}).values()]


def _schemes(config: Mapping[str, Any]) -> Iterator[Scheme]:
    if default := _BLOCKS.get(config.get("quant_method", "")):
        blocks = config.get("weight_block_size", default), *_BY_STRATEGY.values()
        yield from (Scheme(_block(x), has_stacks=True) for x in blocks if x)
    for weights in filter(None, (group.get("weights") for group in _groups(config))):
        if (kind := weights.get("type", "int")) not in ("int", "float"):
            raise UnsupportedError(f"Weights of the type {kind!r} cannot be loaded.")
        if weights.get("sub_block_structure"):
            raise UnsupportedError("Weights with a sub_block_structure cannot be loaded.")
        size = weights.get("group_size") or 0
        strategy = weights.get("strategy") or ("channel" if size else "tensor")
        block = weights.get("block_structure") or ((1, size) if size > 0 else None)
        if not (block := block or _BY_STRATEGY.get(strategy)):
            raise ValueError(f"the strategy {strategy!r} has no size of a block")
        bits, is_symmetric = int(weights.get("num_bits", 8)), weights.get("symmetric", True)
        yield Scheme(_block(block), kind == "float", bits, bool(is_symmetric))


def _block(sizes: Any) -> tuple[int, int]:
    height, width = map(int, sizes.split("x") if isinstance(sizes, str) else sizes)
    if min(height, width) < 1:
        raise ValueError(f"a block of {height} by {width}")
    return height, width
