"""Reading a `.pt2` file in a process that has not seen the model's code."""

from __future__ import annotations

import functools
import json
import logging
import re
import warnings
import zipfile
from collections.abc import Iterator
from typing import IO, Any

import torch
from torch.utils import _pytree as pytree

from stridewise.errors import InputError

_OP = re.compile(rb'"target":\s*"torch\.ops\.(\w+)\.(\w+)')
_SPEC = re.compile(rb'"(?:in|out)_spec":\s*("(?:[^"\\]|\\.)*+")')


class _StandIn(dict[Any, Any]):
    """Takes the place of a class of arguments or results, such as a Hugging Face `ModelOutput`."""

    context: Any = None
    """What the original class told PyTorch of its fields."""


def read_export(path: str) -> torch.export.ExportedProgram:
    logging.getLogger("torch.export").setLevel(logging.ERROR)  # It logs tracebacks.
    with open(path, "rb") as file, warnings.catch_warnings(action="ignore"):
        try:
            for graph in _checked_graphs(file, path):
                _require_ops(graph, path)
                for spec in _SPEC.findall(graph):
                    _register_stand_ins(json.loads(json.loads(spec))[1])
            file.seek(0)
            exported = torch.export.load(file)
        except (InputError, MemoryError):
            raise
        except ModuleNotFoundError as error:
            raise InputError(
                f"{path} holds objects of the module {error.name}. Install that, or export a model "
                "that takes only tensors, numbers, tuples, lists and dicts."
            ) from None
        except Exception:  # PyTorch's message only points to the tracebacks.
            raise InputError(
                f"{path} is not a whole file from torch.export.save, or is from a version "
                f"of PyTorch that {torch.__version__} cannot read. Export the model again."
            ) from None
    if examples := exported.example_inputs:  # They have the original classes.
        leaves = pytree.tree_leaves(examples)
        if _has_stand_ins(spec := exported.call_spec.in_spec):
            is_flat = len(leaves) == spec.num_leaves
            exported._example_inputs = pytree.tree_unflatten(leaves, spec) if is_flat else None
    return exported


def _checked_graphs(file: IO[bytes], path: str) -> Iterator[bytes]:
    """The archive's graphs, as JSON. PyTorch's reader ignores the checksums."""
    with zipfile.ZipFile(file) as archive:
        if damaged := archive.testzip():
            raise InputError(
                f"{path} is damaged: its part {damaged} fails its checksum. Copy it again, or "
                "export the model again."
            )
        yield from (archive.read(name) for name in archive.namelist() if name.endswith(".json"))


def _require_ops(graph: bytes, path: str) -> None:
    names = {(library.decode(), op.decode()) for library, op in _OP.findall(graph)}
    if missing := sorted(
        "::".join(x) for x in names if not hasattr(getattr(torch.ops, x[0]), x[1])
    ):
        raise InputError(
            f"{path} calls {', '.join(missing)}, which PyTorch itself does not define. Import the "
            "package that does, and pass torch.export.load's result to stridewise.compile."
        )


def _register_stand_ins(spec: Any) -> None:
    if (name := spec["type"]) and name not in pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE:
        kind = type(name.rpartition(".")[2], (_StandIn,), {})
        pytree.register_pytree_node(
            kind,
            lambda x: ([*x.values()], x.context),
            functools.partial(_joined, kind),
            serialized_type_name=name,
            flatten_with_keys_fn=lambda x: ([(pytree.MappingKey(k), x[k]) for k in x], x.context),
        )
    for child in spec["children_spec"]:
        _register_stand_ins(child)


def _joined(kind: type[_StandIn], children: Any, context: Any) -> _StandIn:
    """A mapping's context is its keys, and a dataclass's begins with them."""
    children = list(children)
    candidates = [context, *context[:1]] if isinstance(context, list) else []
    named = (x for x in candidates if isinstance(x, list) and all(type(key) is str for key in x))
    keys = next((x for x in named if len(x) == len(children)), range(len(children)))
    joined = kind(zip(keys, children))
    joined.context = context
    return joined


def _has_stand_ins(spec: Any) -> bool:
    is_one = isinstance(spec.type, type) and issubclass(spec.type, _StandIn)
    return is_one or any(map(_has_stand_ins, spec.children()))
