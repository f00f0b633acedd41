"""Reading and writing checkpoints. FP8 matrices stay the bytes that the file holds."""

from __future__ import annotations

import functools
import json
import os
from collections import defaultdict
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from stridewise.errors import InputError, UnsupportedError
from stridewise.hf.checkpoint_layouts import is_float8, take_matrices
from stridewise.hf.stored import store
from stridewise.torch_private import parameter_dict
from stridewise.weights.formats import Quantized

Tensors = dict[str, torch.Tensor]


def read_model(name_or_path: str | os.PathLike[str]) -> tuple[Any, torch.dtype | None]:
    """The model, which computes in f32, and a type that holds its other matrices exactly.

    The type is None unless the checkpoint is in FP8 and has all the rest in one of 16 bits.
    """
    name = os.fspath(name_or_path)
    try:
        return _read(name)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot load the checkpoint {name}: {error}") from error


def keep_savable(model: Any) -> None:
    """Make `save_pretrained` write stored matrices as the f32 weights that they stand for.

    No loader knows the names of their codes: `transformers` would draw random weights instead.
    """
    if any(hasattr(x, "weight_codes") for x in model.modules()):
        model.save_pretrained = functools.partial(_save_widened, model)


def _save_widened(model: Any, *args: Any, state_dict: Tensors | None = None, **how: Any) -> Any:
    tensors = dict(model.state_dict() if state_dict is None else state_dict)
    widened: dict[int, torch.Tensor] = {}  # So that tied weights stay one tensor.
    for name, module in model.named_modules(remove_duplicate=False):
        if (codes := tensors.pop(f"{name}.weight_codes", None)) is not None:
            tensors.pop(f"{name}.weight_scales", None)
            tensors.pop(f"{name}.weight_zero_points", None)
            if codes.data_ptr() not in widened:
                widened[codes.data_ptr()] = module.dequantized()
            tensors[f"{name}.weight"] = widened[codes.data_ptr()]
    return type(model).save_pretrained(model, *args, state_dict=tensors, **how)


def _read(name: str) -> tuple[Any, torch.dtype | None]:
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    kind = _model_class(config)
    quantization = vars(config).pop("quantization_config", None) or {}
    tensors = _tensors(name)
    if not quantization and not any(map(is_float8, tensors.values())):
        return kind.from_pretrained(name, dtype=torch.float32).eval(), None
    if not tensors:
        raise UnsupportedError(f"{name} is quantized, but has no {SAFE_WEIGHTS_NAME}.")
    matrices = take_matrices(tensors, quantization)
    others = {x.dtype for x in tensors.values() if x.dim() > 1 and x.is_floating_point()}
    model = _assembled(kind, config, tensors, matrices)
    if model.can_generate() and _file(name, transformers.utils.GENERATION_CONFIG_NAME):
        model.generation_config = transformers.GenerationConfig.from_pretrained(name)
    model.name_or_path = config.name_or_path = name
    return model.eval(), others.pop() if others in ({torch.bfloat16}, {torch.float16}) else None


def _model_class(config: Any) -> Any:
    """The class that the checkpoint was saved from, or else that of the model with no head."""
    named = getattr(transformers, (config.architectures or ["AutoModel"])[0], None)
    if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel):
        return named
    if type(config) not in transformers.MODEL_MAPPING:
        raise UnsupportedError(f"transformers has no model for a {type(config).__name__}.")
    return transformers.MODEL_MAPPING[type(config)]


def _file(name: str, filename: str) -> str | None:
    return cached_file(name, filename, _raise_exceptions_for_missing_entries=False)


def _tensors(name: str) -> Tensors:
    """The tensors of all shards, mapped and not yet read. Other file formats give none."""
    if _file(name, SAFE_WEIGHTS_NAME):
        shards = [SAFE_WEIGHTS_NAME]
    elif index := _file(name, SAFE_WEIGHTS_INDEX_NAME):
        match json.loads(Path(index).read_bytes()):
            case {"weight_map": dict(homes)}:
                shards = sorted({*map(str, homes.values())})
            case _:
                raise InputError(f"{index} has no weight_map.")
    else:
        return {}
    tensors: Tensors = {}
    for shard in shards:
        if not (path := _file(name, shard)):
            raise InputError(f"The checkpoint {name} lacks its shard {shard}.")
        try:
            tensors |= safetensors.torch.load_file(path)
        except safetensors.SafetensorError as error:
            raise InputError(f"{path} is damaged: {error}") from None
    return tensors


def _assembled(kind: Any, config: Any, tensors: Tensors, matrices: dict[str, Quantized]) -> Any:
    """Let `transformers` load the model, since it knows where names belong and what is tied.

    It is given a blank, which takes no memory, in place of each FP8 matrix.
    """
    blanks = {name: torch.zeros(()).expand(x.codes.shape) for name, x in matrices.items()}
    model, outcome = kind.from_pretrained(
        None,
        config=config,
        state_dict=tensors | blanks,
        dtype=torch.float32,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # They are refused below, by name.
    )
    if missing := outcome["missing_keys"]:
        raise InputError(f"The checkpoint lacks the tensor '{min(missing)}'.")
    for name, found, wanted in outcome["mismatched_keys"]:
        raise InputError(f"'{name}' has shape {[*found]}, but config.json asks for {[*wanted]}.")
    homes = defaultdict(list)
    for module in model.modules():
        if (weight := parameter_dict(module).get("weight")) is not None:
            homes[weight.data_ptr()].append(module)
    for name, blank in blanks.items():
        if not homes[blank.data_ptr()] and name not in outcome["unexpected_keys"]:
            raise UnsupportedError(
                f"'{name}' cannot stay in FP8: {kind.__name__} merges it with other tensors."
            )
        codes, scales, _ = matrices[name]
        owned = Quantized(codes.clone(), scales.clone())  # A file's pages cannot be watched.
        for module in homes[blank.data_ptr()]:
            store(module, owned, str(codes.dtype).removeprefix("torch."))
    return model
