"""Refusing what `transformers` would load wrongly: it takes codes for weights, and drops scales."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

from transformers import modeling_utils

from stridewise.errors import InputError, UnsupportedError
from stridewise.hf.checkpoint_layouts import is_coded, scales_weights
from stridewise.hf.patching import wrapping
from stridewise.hf.stored import stored_weights
from stridewise.torch_private import buffer_dict


@contextlib.contextmanager
def only_plain_tensors() -> Iterator[None]:
    """Check the tensors that this thread's `from_pretrained` loads, whichever files it chooses.

    Its report would not do: that names no types, and an adapter's replaces the base model's.
    """

    def load(original: Any, model: Any, state_dict: dict[str, Any], *args: Any, **how: Any) -> Any:
        for name, tensor in sorted(state_dict.items()):
            if is_coded(name, tensor[...]):
                raise UnsupportedError(
                    f"'{name}' is quantized. Such a checkpoint can be loaded only from "
                    "safetensors, and not with an adapter."
                )
        outcome, *rest = original(model, state_dict, *args, **how)
        refuse_mismatched(outcome.mismatched_keys)
        refuse_unused(model, outcome.unexpected_keys)
        return outcome, *rest

    with wrapping(modeling_utils, "convert_and_load_state_dict_in_model", load):
        yield


def refuse_mismatched(mismatched: Collection[tuple[str, Any, Any]]) -> None:
    for name, found, wanted in sorted(mismatched):
        raise InputError(f"'{name}' has shape {[*found]}, but config.json asks for {[*wanted]}.")


def refuse_unused(model: Any, unused: Collection[str]) -> None:
    """A tensor that `model` has no place for may change what the matrices beside it stand for.

    In a quantized layer any such tensor is refused, and in another layer one named like a scale.
    """
    prefix = f"{model.base_model_prefix}."  # A checkpoint may have a head that the model lacks.
    modules = model.named_modules(remove_duplicate=False)
    layers = {path.removeprefix(prefix): module for path, module in modules}
    for name in sorted(unused):
        path = name.removeprefix(prefix).rpartition(".")[0]
        while path not in layers:  # The file may have a layer for each expert.
            path = path.rpartition(".")[0]
        layer = layers[path]
        has_matrix = any(x.dim() > 1 for x in layer.parameters(recurse=False))
        if path and (stored_weights(layer) or (has_matrix and scales_weights(name))):
            raise UnsupportedError(
                f"'{name}' is in no known layout of quantized weights, and "
                f"{type(model).__name__} has no use for it. The weights may be wrong without it."
            )


def refuse_foreign_codes(model: Any, will_round: bool) -> None:
    """Refuse a model that `transformers` has left quantized, if its layers would go wrong.

    Those for FP8 skip their scales once their codes are widened. Those of `compressed-tensors`
    unpack themselves at the first call, into containers that cannot be watched.
    """
    if not (method := getattr(model, "quantization_method", None)):
        return
    has_codes = any(x.itemsize == 1 or not x.is_floating_point() for x in model.parameters())
    will_unpack = has_codes and method == "compressed-tensors"
    has_unpacked = not all(isinstance(buffer_dict(x), dict) for x in model.modules())
    if (has_codes and will_round) or will_unpack or has_unpacked:
        raise UnsupportedError(
            f"transformers has left this {type(model).__name__} quantized, in layers of its own. "
            "Give the checkpoint's name or folder to stridewise.hf.load."
        )
