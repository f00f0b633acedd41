"""Reading and writing checkpoints. Quantized matrices keep the codes that the file holds."""

from __future__ import annotations

import contextlib
import fnmatch
import functools
import json
import os
import pickle
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import safetensors.torch
import torch
import transformers
from transformers import core_model_loading
from transformers.utils import (
    ADAPTER_CONFIG_NAME,
    CONFIG_NAME,
    SAFE_WEIGHTS_INDEX_NAME,
    SAFE_WEIGHTS_NAME,
    cached_file,
)

from stridewise.errors import InputError, UnsupportedError
from stridewise.frontend.threads import tracing
from stridewise.hf.checkpoint_checks import only_plain_tensors, refuse_mismatched, refuse_unused
from stridewise.hf.checkpoint_layouts import Coded, Tensors, is_coded, take_matrices
from stridewise.hf.checkpoint_schemes import declared_schemes
from stridewise.hf.checkpoint_stacks import Stack, stacked
from stridewise.hf.codes import buffer_names
from stridewise.hf.patching import wrapping
from stridewise.hf.stored import store, stored_weights
from stridewise.hf.stored_layers import HALF_TYPES, widen_when_read
from stridewise.torch_private import parameter_dict
from stridewise.weights import nibbles
from stridewise.weights.formats import LINEAR_INT4, SHORTEST_ROW, Quantized, Storage

UNUSED_BY_TASKS = "pooler.*"
"""What a masked language model's checkpoint lacks when it is read as a plain encoder."""


def read_model(
    name_or_path: str | os.PathLike[str], options: Mapping[str, Any] = {}, may_lack: str = "*"
) -> tuple[Any, torch.dtype | None]:
    """The model, which computes in f32, and a type that holds its other matrices exactly.

    The type is None unless the checkpoint is quantized and has all the rest in one of 16 bits.
    Matrices that a compile with `options` will round stay in the file, and are widened when read.
    `may_lack` is a pattern of the tensors that may be drawn at random if they are missing.
    """
    model, exact_type = read_for_rounding(name_or_path, options, may_lack)
    if _types_to_keep(options):
        widen_when_read(model)
    return model, exact_type


def read_for_rounding(
    name_or_path: str | os.PathLike[str], options: Mapping[str, Any], may_lack: str = "*"
) -> tuple[Any, torch.dtype | None]:
    """As `read_model`, but those matrices are parameters in 16 bits: the model cannot run yet."""
    name = os.fspath(name_or_path)
    try:
        with _matrices_kept_in(_types_to_keep(options)):
            return _read(name, may_lack)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot load the checkpoint {name}: {error}") from error


@contextlib.contextmanager
def reading_for_others() -> Iterator[None]:
    """Read as `read_model` does whatever this thread gives to `from_pretrained`.

    This is for libraries that load models themselves. `transformers` only warns of a method or a
    scale that it does not know, and takes the codes for the weights.
    """
    thread = threading.get_ident()

    def from_pretrained(kind: Any, name: Any, *args: Any, **how: Any) -> Any:
        # `_read` comes back here, and asks for the loading info.
        if threading.get_ident() != thread or how.get("output_loading_info"):
            return original.__func__(kind, name, *args, **how)
        return _read(os.fspath(name), UNUSED_BY_TASKS, kind, **how)[0]

    with tracing:
        base = transformers.PreTrainedModel
        original = vars(base)["from_pretrained"]
        with mock.patch.object(base, "from_pretrained", classmethod(from_pretrained)):
            yield


def _types_to_keep(options: Mapping[str, Any]) -> set[torch.dtype]:
    """Calibration runs the model too often to widen it each time, and knows layers by address."""
    formats = [*filter(None, Storage.of(options.get("weights"), options.get("compute")))]
    if not formats or options.get("calibration") is not None:
        return set()
    # A compile leaves alone a matrix that would not shrink, even if it has the other type.
    asked = {getattr(torch, x.name) for x in formats if x.bits == 16}
    return {x for x in HALF_TYPES if asked <= {x}}


@contextlib.contextmanager
def _matrices_kept_in(types: Collection[torch.dtype]) -> Iterator[None]:
    """Keep `transformers` from widening the matrices of these types, which then stay mapped.

    Loading in their type would also round the tables that the model computes for itself. So would
    keeping a matrix that is too narrow to be rounded, since Swin V2 takes a table's type from one.
    """
    if not types:
        yield
        return

    def spawn(
        original: Any, pool: Any, tensor: Any, device: Any = None, dtype: Any = None, **how: Any
    ) -> Any:
        if dtype is torch.float32:
            tensor = tensor[...]
            if tensor.dtype in types and tensor.shape[1:].numel() >= SHORTEST_ROW:
                dtype = None
        return original(pool, tensor, device, dtype, **how)

    with wrapping(core_model_loading, "spawn_materialize", spawn):
        yield


def keep_savable(model: Any) -> None:
    """Make `save_pretrained` write stored matrices as the f32 weights that they stand for.

    No loader knows the names of their codes: `transformers` would draw random weights instead.
    """
    if any(map(stored_weights, model.modules())):
        model.save_pretrained = functools.partial(_save_widened, model)


def _save_widened(model: Any, *args: Any, state_dict: Tensors | None = None, **how: Any) -> Any:
    tensors = dict(model.state_dict() if state_dict is None else state_dict)
    widened: dict[int, torch.Tensor] = {}  # So that tied weights stay one tensor.
    for path, module in model.named_modules(remove_duplicate=False):
        for name in stored_weights(module):
            codes, *_ = [tensors.pop(f"{path}.{x}", None) for x in buffer_names(name)]
            if codes is not None:
                if codes.data_ptr() not in widened:
                    widened[codes.data_ptr()] = module.dequantized(name)
                tensors[f"{path}.{name}"] = widened[codes.data_ptr()]
    return type(model).save_pretrained(model, *args, state_dict=tensors, **how)


def _read(name: str, may_lack: str, kind: Any = None, **how: Any) -> tuple[Any, torch.dtype | None]:
    """`how` holds options of `from_pretrained`."""
    folder = how.get("subfolder") or ""
    file = functools.partial(
        cached_file, name, subfolder=folder, _raise_exceptions_for_missing_entries=False
    )
    if not how.get("config") and file(ADAPTER_CONFIG_NAME) and not file(CONFIG_NAME):
        raise UnsupportedError(
            f"{name} is a PEFT adapter, and not a whole model. Merge it into its base model with "
            "merge_and_unload(), and save that."
        )
    config = how.get("config") or transformers.AutoConfig.from_pretrained(
        name, subfolder=folder, trust_remote_code=False
    )
    kind = kind or _model_class(config)
    how |= {"dtype": torch.float32, "output_loading_info": True}
    declarations, tensors = _take_declarations(config), _tensors(name, config, file)
    if not declarations and not any(map(is_coded, tensors, tensors.values())):
        return _read_plain(name, may_lack, kind, how), None
    schemes = declared_schemes(declarations)
    if file(ADAPTER_CONFIG_NAME) or (how.get("adapter_kwargs") or {}).get("_adapter_model_path"):
        raise UnsupportedError(f"{name} is quantized, and cannot be loaded with an adapter.")
    if not tensors:
        raise UnsupportedError(f"{name} is quantized, but has no {SAFE_WEIGHTS_NAME}.")
    matrices = stacked(kind, config, take_matrices(tensors, schemes), tensors)
    others = {x.dtype for x in tensors.values() if x.dim() > 1 and x.is_floating_point()}
    model = _assembled(kind, tensors, matrices, how | {"config": config})
    if model.can_generate() and file(transformers.utils.GENERATION_CONFIG_NAME):
        model.generation_config = transformers.GenerationConfig.from_pretrained(
            name, subfolder=folder
        )
    model.name_or_path = config.name_or_path = name
    return model.eval(), others.pop() if others in ({torch.bfloat16}, {torch.float16}) else None


def _read_plain(name: str, may_lack: str, kind: Any, how: Mapping[str, Any]) -> Any:
    try:
        with only_plain_tensors():
            model, outcome = kind.from_pretrained(name, **how)
    except (EOFError, pickle.UnpicklingError, RuntimeError) as error:
        # PyTorch's message goes on to advise loading the file unsafely.
        cause = str(error).partition(". ")[0] or "a file is empty"
        raise InputError(f"Cannot read the weights of {name}: {cause}. Are they whole?") from error
    missing = sorted(outcome["missing_keys"])
    if needed := [key for key in missing if not fnmatch.fnmatchcase(key, may_lack)]:
        raise InputError(f"The checkpoint {name} lacks the tensor '{needed[0]}'.")
    if missing:  # The commands silence `transformers`' report.
        others = f" and {len(missing) - 1} more tensors" if missing[1:] else ""
        warnings.warn(f"{name} lacks '{missing[0]}'{others}: random values stand in.", stacklevel=1)
    return model.eval()


def _take_declarations(config: Any) -> list[Mapping[str, Any]]:
    """Remove each `quantization_config`, also from parts such as `text_config`."""
    own = vars(config).pop("quantization_config", None)
    parts = [x for x in vars(config).values() if isinstance(x, transformers.PreTrainedConfig)]
    return [*filter(None, [own]), *(x for part in parts for x in _take_declarations(part))]


def _model_class(config: Any) -> Any:
    """The class that the checkpoint was saved from, or else that of the model with no head."""
    named = getattr(transformers, (config.architectures or ["AutoModel"])[0], None)
    if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel):
        return named
    if type(config) not in transformers.MODEL_MAPPING:
        raise UnsupportedError(f"transformers has no model for a {type(config).__name__}.")
    return transformers.MODEL_MAPPING[type(config)]


def _tensors(name: str, config: Any, file: Callable[[str], str | None]) -> Tensors:
    """The tensors of all shards, mapped and not yet read. Other file formats give none."""
    named = getattr(config, "transformers_weights", None)
    candidates = [named] if named else [SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME]
    first = next(filter(file, candidates), "")
    if first.endswith(".safetensors"):
        shards = [first]
    elif first.endswith(".json") and (index := file(first)):
        match json.loads(Path(index).read_bytes()):
            case {"weight_map": dict(homes)}:
                shards = sorted({*map(str, homes.values())})
            case _:
                raise InputError(f"{index} has no weight_map.")
    else:
        return {}
    tensors: Tensors = {}
    for shard in shards:
        if not (path := file(shard)):
            raise InputError(f"The checkpoint {name} lacks its shard {shard}.")
        try:
            tensors |= safetensors.torch.load_file(path)
        except safetensors.SafetensorError as error:
            raise InputError(f"{path} is damaged: {error}") from None
    return tensors


def _assembled(
    kind: Any, tensors: Tensors, matrices: dict[str, Coded | Stack], how: dict[str, Any]
) -> Any:
    """Let `transformers` load the model, since it knows where names belong and what is tied.

    It is given a blank, which takes no memory, in place of each quantized matrix.
    """
    blanks = {name: torch.zeros(()).expand(x.shape) for name, x in matrices.items()}
    how = how | {"ignore_mismatched_sizes": True}  # They are refused below, by name.
    model, outcome = kind.from_pretrained(None, state_dict=tensors | blanks, **how)
    if missing := outcome["missing_keys"]:
        raise InputError(f"The checkpoint lacks the tensor '{min(missing)}'.")
    refuse_mismatched(outcome["mismatched_keys"])
    homes = defaultdict(list)
    for module in model.modules():
        for attribute, weight in parameter_dict(module).items():
            if weight is not None:
                homes[weight.data_ptr()].append((module, attribute))
    for name, blank in blanks.items():
        if not homes[blank.data_ptr()]:
            raise UnsupportedError(
                f"'{name}' cannot keep its codes: {kind.__name__} rearranges it as it loads."
            )
        quantized, format_name = _in_storage(matrices[name].unpacked(), matrices[name].bits)
        for module, attribute in homes[blank.data_ptr()]:
            store(module, quantized, format_name, blank.dim() - 1, attribute)
    refuse_unused(model, outcome["unexpected_keys"])
    return model


def _in_storage(quantized: Quantized, bits: int) -> tuple[Quantized, str]:
    """The same values in a stored format, and its name. They are copies, which can be watched."""
    codes, scales, zero_points = quantized
    has_whole_words = codes.shape[-1] // scales.shape[-1] % nibbles.WORD == 0
    is_narrow = bits <= LINEAR_INT4.bits and codes.dtype is torch.int8 and has_whole_words
    if is_narrow and -8 <= codes.min() <= codes.max() < 8:
        packed = nibbles.pack(LINEAR_INT4.encode(codes.numpy()).view("u1"), codes.dim() - 1)
        return Quantized(torch.tensor(packed), scales, zero_points), LINEAR_INT4.name
    name = str(codes.dtype).removeprefix("torch.")
    copy = codes.clone(memory_format=torch.contiguous_format)
    return Quantized(copy, scales.float(), zero_points), name
