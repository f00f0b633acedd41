"""Which of a model's matrices can be stored, and giving them codes."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from stridewise.dtypes import Array
from stridewise.hf.codes import buffer_names
from stridewise.hf.loans import settle_loans
from stridewise.hf.stored import store, stored_weights
from stridewise.runtime.tensors import to_array, torch_framework
from stridewise.torch_private import parameter_dict, tensor_converter
from stridewise.weights import nibbles
from stridewise.weights.formats import Matrix, Quantized, Storage
from stridewise.weights.layers import Layer, RoundedLayers

HALF_TYPES = torch.bfloat16, torch.float16


class StoredLayers:
    """The linear layers, convolutions, embeddings and experts of some models, tied weights once."""

    def __init__(
        self, models: Sequence[nn.Module], modules: Mapping[str, nn.Module], storage: Storage
    ) -> None:
        """`modules` has theirs, by all the names that the user knows them by."""
        settle_loans()
        names: dict[nn.Module, list[str]] = defaultdict(list)
        for name, module in modules.items():
            names[module].append(name)
        users = _users(nn.ModuleList(models))
        matrices = []
        for weight, places in users.items():
            are_tables = [isinstance(module, nn.Embedding) for module, _ in places]
            uses = not all(are_tables), any(are_tables)
            matrices.append(Matrix(to_array(weight), _k_dims(*places[-1]), *uses))
        self._homes = {}
        for (weight, places), x, row in zip(users.items(), matrices, storage.formats(matrices)):
            holders = tuple(name for module, _ in places for name in names[module])
            if row:
                layer = Layer(f"{holders[0]}.{places[0][1]}", holders, x.data, x.k_dims, row)
                self._homes[layer] = weight, places
        self.layers = [*self._homes]

    def store_exactly(self) -> None:
        """Let the layers in 16 bits compute in f32 as they are, until `store` is called."""
        for weight, places in self._homes.values():
            _store_exactly(weight, places)

    def store(self, rounded: RoundedLayers) -> None:
        """Give the modules these codes. A layer that has none gets its original weight back."""
        for layer, (weight, places) in self._homes.items():
            if stored := rounded[layer.key]:
                quantized = Quantized(*(None if x is None else _owned(x) for x in stored[1]))
                packed_dim = nibbles.packed_dim(layer.data.shape, layer.k_dims)
            for module, name in places:
                if stored:
                    store(module, quantized, stored[0].name, packed_dim, name)
                elif name in stored_weights(module):
                    setattr(module, name, weight)


def widen_when_read(model: nn.Module) -> None:
    """Make `model` compute in f32, with no f32 copy of the matrices that it has in 16 bits."""
    for weight, places in _users(model).items():
        _store_exactly(weight, places)
    f32_converter([model])()


def _store_exactly(weight: torch.Tensor, places: Sequence[tuple[nn.Module, str]]) -> None:
    if weight.dtype in HALF_TYPES:
        codes, format_name = Quantized(weight.data), str(weight.dtype).removeprefix("torch.")
        for module, name in places:
            store(module, codes, format_name, name=name)


def _users(model: nn.Module) -> dict[torch.Tensor, list[tuple[nn.Module, str]]]:
    """The matrices that can be stored, each with the modules and the names that it is held by."""
    users: dict[torch.Tensor, list[tuple[nn.Module, str]]] = {}
    routers = {x for module in model.modules() for x in _routers(module)}
    for module in model.modules():
        for name, weight in parameter_dict(module).items():
            if weight is not None and module not in routers and _k_dims(module, name):
                users.setdefault(weight, []).append((module, name))
    # A weight that another kind of module holds too may be any table, and must stay tied to it.
    holders = Counter[Any](x for module in model.modules() for x in parameter_dict(module).values())
    return {x: places for x, places in users.items() if holders[x] == len(places)}


def f32_converter(models: Sequence[nn.Module]) -> Callable[[], object]:
    """What makes the rest of the models f32, as their matrices are once they are stored."""
    whole = nn.ModuleList(models)
    is_double = any(x.dtype is torch.float64 for x in _users(whole))

    def in_f32(x: torch.Tensor) -> torch.Tensor:
        is_precise_table = x.dtype is torch.float64 and not is_double
        return x.float() if x.is_floating_point() and not is_precise_table else x

    return functools.partial(tensor_converter(whole), in_f32)


def _owned(array: Array) -> torch.Tensor:
    """A copy in PyTorch's own memory, which alone can be watched without being read."""
    tensor: torch.Tensor = torch_framework().from_array(array)
    return tensor.clone()


def _k_dims(module: nn.Module, name: str) -> tuple[int, ...]:
    """The dimensions of a parameter that its module sums over. Other kinds of module have none."""
    if name in _stacks(module):
        return (1,) if module.is_transposed else (2,)
    if name != "weight":
        return ()
    if isinstance(module, nn.Linear | nn.Embedding):
        return (1,) if getattr(module, "max_norm", None) is None else ()
    if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        return tuple(range(1, 2 + len(module.kernel_size)))
    return (0,) if isinstance(module, Conv1D) else ()


def _stacks(module: nn.Module) -> dict[str, torch.Tensor]:
    """The experts' matrices, or their codes, if `module` has the interface for experts."""
    if not isinstance(vars(module).get("is_transposed"), bool):
        return {}
    codes = {name: getattr(module, buffer_names(name)[0]) for name in stored_weights(module)}
    tensors = {**parameter_dict(module), **codes}
    return {name: x for name, x in tensors.items() if x is not None and x.dim() == 3}


def _routers(block: nn.Module) -> list[nn.Module]:
    """The linear layers beside a stack of experts that have an output for each of them.

    They are small, and an error in them sends a token to another expert.
    """
    counts = {len(x) for child in block.children() for x in _stacks(child).values()}
    layers = (x for x in block.modules() if isinstance(x, nn.Linear)) if counts else ()
    return [x for x in layers if x.out_features in counts]
