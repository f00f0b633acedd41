"""State that a model keeps by assigning to its attributes, which `torch.export` would drop."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from stridewise.errors import UnsupportedError


class Assignments:
    """Make one while tracing, before the model runs."""

    def __init__(self, root: torch.nn.Module) -> None:
        self._before = list(_tensor_attributes(root))
        self._dropped: set[str] = set()

    def as_writes(self, results: list[Any]) -> list[Any]:
        """Copy each new buffer into the old one. Returns `results`, safe from those writes."""
        writes = []
        for name, holder, key, old, is_buffer in self._before:
            if (new := holder.get(key)) is old:
                continue
            fits = isinstance(new, torch.Tensor) and (new.dtype, new.shape) == (
                old.dtype,
                old.shape,
            )
            if is_buffer and fits:
                holder[key] = old
                writes.append((old, new.clone()))
            else:
                self._dropped.add(name)

        def spared(x: torch.Tensor) -> torch.Tensor:
            is_overwritten = any(x.untyped_storage() is old.untyped_storage() for old, _ in writes)
            return x.clone() if is_overwritten else x

        if writes:
            results = pytree.tree_map_only(torch.Tensor, spared, results)
        for old, new in writes:
            old.copy_(new)
        return results

    def check(self, exported: ExportedProgram) -> None:
        """An assignment may be dropped only if the next call would not have read its value."""
        nodes = exported.graph.find_nodes(op="placeholder")
        for node, spec in zip(nodes, exported.graph_signature.input_specs):
            if spec.target in self._dropped and node.users:
                raise UnsupportedError(
                    f"The model reads '{str(spec.target).removeprefix('model.')}' and assigns to "
                    "it. To carry state between calls, use a buffer whose shape and dtype stay."
                )


def _tensor_attributes(root: torch.nn.Module) -> Iterator[tuple[str, Any, str, Any, bool]]:
    """Each one's full name, the dict that holds it, its key, its value, and if it is a buffer."""
    for prefix, module in root.named_modules():
        for holder in (module._buffers, vars(module)):
            for key, value in holder.items():
                if isinstance(value, torch.Tensor):
                    yield f"{prefix}.{key}", holder, key, value, holder is module._buffers
