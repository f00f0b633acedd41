"""Loads a `.pt2` file for a command, in a process that has not imported the model's code."""

from __future__ import annotations

import collections
import contextlib
import importlib
import json
import logging
import re
import warnings
import zipfile
from collections.abc import Iterator
from functools import cached_property, partial
from typing import IO, Any

import numpy as np
import torch

import stridewise as sw
from stridewise.cli.models import Eager, Model
from stridewise.errors import InputError
from stridewise.runtime.tensors import torch_framework
from stridewise.torch_private import SERIALIZER_LOGGER, pytree, register_namedtuple
from stridewise.verification.arrays import Arguments
from stridewise.verification.result import Verification

_OP = re.compile(rb'"target":\s*"torch\.ops\.(\w+)\.(\w+)')
_GRAPH = re.compile(r"[^/]*/models/.*\.json")
_LIBRARIES = {"transformers": "transformers.integrations.moe"}
"""Libraries of ops, and the modules that define them."""


class _StandIn(dict[Any, Any]):
    """Takes the place of a class of arguments or results, such as a Hugging Face `ModelOutput`."""

    context: Any = None
    """The pytree context of the original class."""


class Exported(Model):
    @cached_property
    def _exported(self) -> Any:
        return _read(self.name)

    @cached_property
    def program(self) -> sw.Program:
        return sw.capture(self._exported)

    def call(self, may_make_up: bool = True) -> Arguments:
        """Prefers the export's own examples to generated inputs, since their indices are valid."""
        is_sized = self._files or self._arguments.batch or self._arguments.length
        if may_make_up and not is_sized and (examples := self._exported.example_inputs):
            return Arguments(*examples)
        args, kwargs = super().call(may_make_up)
        named = self.program.signature.by_name(args, kwargs)
        keywords = self._exported.call_spec.in_spec.child(1).context  # These must go by name.
        positional = tuple(x for name, x in named.items() if name not in keywords)
        return Arguments(positional, {name: named[name] for name in keywords})

    def _eager(self) -> Eager:
        """Uses generated inputs only if the export has no examples."""
        examples = None if self._files else self._exported.example_inputs
        call = examples or tuple(self.call())
        args, kwargs = pytree.tree_map_only(np.ndarray, torch_framework().from_array, call)
        return Eager(self._exported, args, kwargs)

    def verify(self, tolerance: float | None) -> Verification:
        return sw.verify(self._exported, *self.call(), tolerance=tolerance, **self.options)


def _read(path: str) -> torch.export.ExportedProgram:
    for name in ("torch.export", SERIALIZER_LOGGER):
        logging.getLogger(name).setLevel(logging.ERROR)  # They log tracebacks.
    foreign: list[str] = []
    with open(path, "rb") as file, warnings.catch_warnings(action="ignore"):
        try:
            for text in _checked_graphs(file, path):
                _require_ops(text, path)
                foreign += _register_stand_ins(json.loads(text)["graph_module"])
            file.seek(0)
            exported = torch.export.load(file)
        except (InputError, MemoryError):
            raise
        except Exception as error:  # PyTorch's message only points to the tracebacks.
            if foreign and isinstance(error, ImportError | AttributeError):
                raise InputError(
                    f"{path} holds examples of the class {foreign[0]}, which cannot be imported. "
                    "Set the export's example_inputs to None before saving it."
                ) from None
            raise InputError(
                f"{path} is not a whole file from torch.export.save, or is from a version "
                f"of PyTorch that {torch.__version__} cannot read. Export the model again."
            ) from None
    if foreign:
        exported.example_inputs = None  # They have the original classes, and not the stand-ins.
    return exported


def _checked_graphs(file: IO[bytes], path: str) -> list[bytes]:
    """The archive's graphs as JSON, after testing the checksums, which PyTorch's reader ignores."""
    with zipfile.ZipFile(file) as archive:
        if damaged := archive.testzip():
            raise InputError(
                f"{path} is damaged: its part {damaged} fails its checksum. Copy it again, or "
                "export the model again."
            )
        return [archive.read(name) for name in archive.namelist() if _GRAPH.fullmatch(name)]


def _require_ops(graph: bytes, path: str) -> None:
    names = {(library.decode(), op.decode()) for library, op in _OP.findall(graph)}
    for library, op in sorted(names):
        if library in _LIBRARIES:
            with contextlib.suppress(ImportError):
                importlib.import_module(_LIBRARIES[library])
        if not hasattr(getattr(torch.ops, library), op):
            raise InputError(
                f"{path} calls {library}::{op}, which PyTorch itself does not define. In Python, "
                "import the package that does, and compile what torch.export.load returns."
            )


def _register_stand_ins(module: Any) -> list[str]:
    """Register a pytree stand-in for each unknown class. Returns those that arguments use."""
    for name, x in module.get("treespec_namedtuple_fields", {}).items():
        if name not in pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE:
            fields = x["field_names"]
            row = collections.namedtuple("row", fields, rename=True)  # type: ignore[misc]
            register_namedtuple(row, serialized_type_name=name)
    signatures = [x["signature"] for x in module["module_call_graph"] if x["signature"]]
    taken, returned = (
        [name for x in signatures for name in _class_names(json.loads(x[side])[1])]
        for side in ("in_spec", "out_spec")
    )
    for name in {*taken, *returned} - pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE.keys():
        kind = type(name.rpartition(".")[2], (_StandIn,), {"__module__": __name__})
        pytree.register_pytree_node(
            kind,
            lambda x: ([*x.values()], x.context),
            partial(_joined, kind),
            serialized_type_name=name,
            flatten_with_keys_fn=lambda x: ([(pytree.MappingKey(k), x[k]) for k in x], x.context),
        )
    return [x for x in taken if pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE[x].__module__ == __name__]


def _class_names(spec: Any) -> Iterator[str]:
    if name := spec["type"]:
        yield spec["context"] if name == "collections.namedtuple" else name
    for child in spec["children_spec"]:
        yield from _class_names(child)


def _joined(kind: type[_StandIn], children: Any, context: Any) -> _StandIn:
    """A mapping's context is its keys, and a dataclass's begins with them."""
    children = list(children)
    candidates = [context, *context[:1]] if isinstance(context, list) else []
    named = (x for x in candidates if isinstance(x, list) and all(type(key) is str for key in x))
    keys = next((x for x in named if len(x) == len(children)), range(len(children)))
    joined = kind(zip(keys, children))
    joined.context = context
    return joined
