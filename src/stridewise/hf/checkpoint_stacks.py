"""Quantized matrices that `transformers` would join or transpose, such as a layer's experts.

It would do so in f32. Its own operations are applied to their codes and scales instead.
"""

from __future__ import annotations

import copy
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.pytorch_utils import Conv1D

from stridewise.errors import InputError, UnsupportedError
from stridewise.hf.checkpoint_layouts import Coded, Tensors
from stridewise.weights.formats import Quantized, scaled


class _Join(NamedTuple):
    target: str
    converter: Any
    members: Mapping[str, list[str]]
    """The names of the checkpoint's tensors, in order, for each of the converter's patterns."""

    @property
    def names(self) -> list[str]:
        return [name for names in self.members.values() for name in names]

    def of(self, tensors: Tensors) -> torch.Tensor:
        parts: Any = {key: [tensors[x] for x in names] for key, names in self.members.items()}
        patterns = self.converter.source_patterns, self.converter.target_patterns
        try:
            for operation in self.converter.operations:
                parts = operation.convert(parts, *patterns)
        except RuntimeError as error:
            raise InputError(f"The parts of '{self.target}' do not fit together: {error}") from None
        (joined,) = parts.values()
        assert isinstance(joined, torch.Tensor)
        return joined


class Stack(NamedTuple):
    """Matrices whose codes have one type. Like a `Coded`, it is read only when it is unpacked."""

    join: _Join
    matrices: Mapping[str, Coded]

    @property
    def shape(self) -> tuple[int, ...]:
        blanks = {name: torch.empty(x.shape, device="meta") for name, x in self.matrices.items()}
        return self.join.of(blanks).shape

    @property
    def bits(self) -> int:
        return max(x.bits for x in self.matrices.values())

    def unpacked(self) -> Quantized:
        parts = {name: x.unpacked() for name, x in self.matrices.items()}
        shares = {name: x.codes.shape[-1] // x.scales.shape[-1] for name, x in parts.items()}
        common = math.gcd(*shares.values())

        def joined(grids: Tensors) -> torch.Tensor:
            finer = {
                name: x.repeat_interleave(shares[name] // common, -1) for name, x in grids.items()
            }
            return self.join.of(finer)

        def zero_points(x: Quantized) -> Any:
            return torch.zeros_like(x.scales).char() if x.zero_points is None else x.zero_points

        is_symmetric = all(x.zero_points is None for x in parts.values())
        return Quantized(
            self.join.of({name: x.codes for name, x in parts.items()}),
            joined({name: x.scales for name, x in parts.items()}),
            None if is_symmetric else joined({name: zero_points(x) for name, x in parts.items()}),
        )


def stacked(
    kind: Any, config: Any, matrices: Mapping[str, Coded], tensors: Tensors
) -> dict[str, Coded | Stack]:
    """Those `matrices` that a model of this `kind` has, arranged as it has them.

    Parts of one parameter whose types differ go to `tensors` in f32.
    """
    places = _places(kind, config, [*matrices, *tensors])
    alone = {
        name: _oriented(name, x, places[name]) for name, x in matrices.items() if name in places
    }
    stacks = {}
    for join in _joins(places):
        parts = {name: alone.pop(name) for name in join.names if name in matrices}
        if len(parts) == len(join.names) and len({x.dtype for x in parts.values()}) == 1:
            stacks[join.target] = Stack(join, parts)
            continue
        for name, part in parts.items():
            tensors[name] = scaled(
                Quantized(*(x if x is None else x.float() for x in part.unpacked()))
            )
    return {**alone, **stacks}


class _Place(NamedTuple):
    """The parameter that a tensor goes to, and the converter and its pattern that take it there."""

    target: str
    shape: torch.Size
    converter: Any
    pattern: str | None
    rows_are_outputs: bool

    @property
    def is_join(self) -> bool:
        joins = loading.MergeModulelist, loading.Concatenate
        return bool(self.pattern) and all(type(x) in joins for x in self.converter.operations)


def _places(kind: Any, config: Any, names: Iterable[str]) -> dict[str, _Place]:
    """In the order in which `transformers` loads them. A tensor that it would skip has none."""
    with torch.device("meta"):
        model = kind(copy.deepcopy(config))
    transforms, parameters = get_model_conversion_mapping(model), model.state_dict()
    renamings = [x for x in transforms if isinstance(x, loading.WeightRenaming)]
    converters = [x for x in transforms if isinstance(x, loading.WeightConverter)]
    by_pattern: dict[str | None, Any] = {key: x for x in converters for key in x.source_patterns}
    places = {}
    for name in sorted(names, key=loading.dot_natural_key):
        target, pattern = loading.rename_source_key(
            name, renamings, converters, model.base_model_prefix, parameters
        )
        if target not in parameters:
            target, pattern = name, None
        if target in parameters:
            shape, layer = parameters[target].shape, model.get_submodule(target.rpartition(".")[0])
            # Stacks without the interface for experts may lie either way.
            is_transposed = getattr(layer, "is_transposed", len(shape) > 2)
            rows_are_outputs = not (is_transposed or isinstance(layer, Conv1D))
            places[name] = _Place(target, shape, by_pattern.get(pattern), pattern, rows_are_outputs)
    return places


def _oriented(name: str, matrix: Coded, place: _Place) -> Coded:
    if place.is_join:
        return matrix
    is_turned = _is_turned(name, matrix, place)
    if matrix.assumes_rows_are_outputs and place.rows_are_outputs == is_turned:
        raise UnsupportedError(
            f"The rows of '{name}' may be its inputs, and its scales have too few axes to tell "
            "whether they cover rows or columns."
        )
    return matrix.transposed() if is_turned else matrix


def _is_turned(name: str, matrix: Coded, place: _Place) -> bool:
    """Any conversion but a transposition would move the codes away from their scales."""
    if not place.pattern:
        return False
    match place.converter.operations:
        case [loading.Transpose(dim0=1, dim1=2, check_dims=True)] if len(matrix.shape) == 3:
            return matrix.shape != place.shape
    steps = " and ".join(type(x).__name__ for x in place.converter.operations)
    raise UnsupportedError(f"'{name}' cannot keep its codes: it is loaded through {steps}.")


def _joins(places: Mapping[str, _Place]) -> list[_Join]:
    members: defaultdict[str, dict[str, list[str]]] = defaultdict(dict)
    converters = {}
    for name, place in places.items():
        if place.pattern and place.is_join:
            members[place.target].setdefault(place.pattern, []).append(name)
            converters[place.target] = place.converter
    return [_Join(target, converters[target], x) for target, x in members.items()]
