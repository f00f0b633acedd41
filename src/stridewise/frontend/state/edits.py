"""What a model does to the lists and dicts among its arguments."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping, MutableMapping, MutableSequence
from typing import Any

from stridewise.errors import UnsupportedError
from stridewise.frontend import trees
from stridewise.frontend.state.snapshot import parts
from stridewise.signature import Edit
from stridewise.torch_private import pytree, pytree_node_type


class ArgumentContainers:
    """A snapshot of the containers in the arguments, taken before the model runs."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self._before = [
            (name, path, container, parts(container))
            for name, argument in arguments.items()
            for path, container in _containers(argument, ())
        ]

    def edits(self, traced: list[Any]) -> Iterator[Edit]:
        """An `Edit` for each container that changed. The tensors in it are appended to `traced`."""
        for name, path, container, before in self._before:
            now = parts(container)
            if [*now] == [*before] and all(map(operator.is_, now.values(), before.values())):
                continue
            if isinstance(container, MutableMapping):
                yield Edit(name, path, trees.from_value(dict(container), traced))
            elif isinstance(container, MutableSequence):
                yield Edit(name, path, trees.from_value(list(container), traced))
            else:
                raise UnsupportedError(
                    f"The model changes the {type(container).__name__} in its argument '{name}'. "
                    "Use a dict or a list, or return the new value."
                )


def _containers(value: Any, path: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], Any]]:
    if node := pytree.SUPPORTED_NODES.get(pytree_node_type(value)):
        yield path, value
        for i, child in enumerate(node.flatten_fn(value)[0]):
            yield from _containers(child, (*path, i))
