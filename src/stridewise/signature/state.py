"""What a call changes besides its tensor arguments: the model's buffers, and lists and dicts."""

from __future__ import annotations

from typing import Any, NamedTuple

from stridewise.errors import InputError
from stridewise.signature.trees import Tree


class State(NamedTuple):
    """A buffer that the model writes or assigns. Between calls, the user may assign it too."""

    name: str
    homes: tuple[tuple[dict[str, Any], str], ...]
    """Each dict that holds the buffer, with its key there. Several modules may share a buffer."""

    @staticmethod
    def holding(name: str, tensor: Any) -> State:
        return State(name, (({name: tensor}, name),))

    @property
    def tensor(self) -> Any:
        (holder, key), *others = self.homes
        tensor = holder.get(key)
        if others and any(holder.get(key) is not tensor for holder, key in others):
            raise InputError(
                f"The buffer '{self.name}' was shared with another when the model was compiled, "
                "and is no longer. Assign one tensor to both, or compile again."
            )
        return tensor

    def assign(self, tensor: Any) -> None:
        for holder, key in self.homes:
            holder[key] = tensor


class Edit(NamedTuple):
    """The new contents, `tree`, of a list or dict argument that the model mutates."""

    parameter: str
    path: tuple[int, ...]
    """The child to take at each level of the argument `parameter`, to reach the container."""
    tree: Tree
