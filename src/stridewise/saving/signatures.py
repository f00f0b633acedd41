"""How a model is called, as JSON."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from stridewise import dtypes
from stridewise.dtypes import Array
from stridewise.runtime.gpu.arrays import unwrapped
from stridewise.runtime.tensors import to_host
from stridewise.saving import record
from stridewise.saving.container import Data, spanned
from stridewise.saving.expressions import Reader, Writer
from stridewise.saving.places import without_folders
from stridewise.signature import (
    ArgumentLayout,
    Branch,
    Edit,
    Fixed,
    Item,
    LayoutDependence,
    LayoutGuard,
    Leaf,
    Signature,
    Size,
    Spelling,
    State,
    StorageView,
    Tree,
)

_CONTAINERS = {"tuple": tuple, "list": list, "dict": dict}
_STAND_INS: dict[str, tuple[type, Any]] = {
    "record": (record.Record, record.joined),
    "named tuple": (record.Fields, record.Fields),
}
_DEPENDENCES = {
    "none": LayoutDependence.NONE,
    "strides": LayoutDependence.STRIDES,
    "storage": LayoutDependence.STORAGE,
}


def write_signature(w: Writer, data: Data, signature: Signature) -> dict[str, Any]:
    guard, state = signature.guard, [to_host(unwrapped(x.tensor)) for x in signature.state]
    return {
        "parameters": [[name, _write_tree(w, tree)] for name, tree in signature.parameters],
        "positional": signature.positional,
        "returns": _write_tree(w, signature.returns),
        "writes": signature.writes,
        "state": [[x.dtype.name, x.shape, data.add(x)] for x in state],
        "state_names": [x.name for x in signature.state],
        "assignments": signature.assignments,
        "in_place": [[position, without_folders(write)] for position, write in signature.in_place],
        "edits": [[name, path, _write_tree(w, tree)] for name, path, tree in signature.edits],
        "classes": signature.classes,
        "conditions": [
            [w.index(index), without_folders(meaning)] for index, meaning in signature.conditions
        ],
        "torch": signature.is_from_torch,
        "aliases": [[result, source, w.chain(view)] for result, source, view in signature.aliases],
        "memory": guard
        and {
            "sees": next(word for word, x in _DEPENDENCES.items() if x == guard.dependence),
            "written": guard.written,
            "placements": [[x.position, x.storage, x.offset, x.strides] for x in guard.views],
            "twins": guard.identical,
            "order": guard.depends_on_order,
        },
        **({"layouts": signature.layouts} if signature.layouts else {}),
    }


def read_layouts(entry: Any) -> tuple[tuple[int, ArgumentLayout], ...]:
    return tuple((i, ArgumentLayout(tuple(order), tuple(loose))) for i, (order, loose) in entry)


def read_signature(r: Reader, data: Array, entry: Any) -> Signature:
    if guard := entry["memory"]:
        views = tuple(StorageView(a, b, c, tuple(d)) for a, b, c, d in guard["placements"])
        pairs = guard.get("twins", None)
        identical = None if pairs is None else tuple((a, b) for a, b in pairs)
        dependence, written = _DEPENDENCES[guard["sees"]], tuple(guard["written"])
        guard = LayoutGuard(dependence, written, views, identical, guard.get("order", False))
    names = entry.get("state_names", ["state"] * len(entry["state"]))
    state = (
        np.array(spanned(data, span)).view(dtypes.BY_NAME[dtype].numpy).reshape(shape)
        for dtype, shape, span in entry["state"]
    )
    return Signature(
        parameters=tuple((name, _read_tree(r, tree)) for name, tree in entry["parameters"]),
        positional=entry["positional"],
        returns=_read_tree(r, entry["returns"]),
        writes=tuple((result, target) for result, target in entry["writes"]),
        state=tuple(map(State.holding, names, state)),
        conditions=tuple((r.index(index), meaning) for index, meaning in entry["conditions"]),
        is_from_torch=entry["torch"],
        aliases=tuple((result, source, r.chain(view)) for result, source, view in entry["aliases"]),
        guard=guard,
        assignments=tuple((result, target) for result, target in entry.get("assignments", ())),
        in_place=tuple((position, write) for position, write in entry.get("in_place", ())),
        edits=tuple(
            Edit(name, tuple(path), _read_tree(r, tree))
            for name, path, tree in entry.get("edits", ())
        ),
        classes=tuple(entry.get("classes", ())),
        layouts=read_layouts(entry.get("layouts", ())),
    )


def _write_tree(w: Writer, tree: Tree) -> list[Any]:
    match tree:
        case Leaf(position):
            return ["number" if isinstance(tree, Item) else "tensor", position]
        case Size(value):
            return ["size", w.index(value)]
        case Fixed(value):
            return ["fixed", _write_value(value)]
        case Branch(kind, keys, children):
            word = kind.__name__ if kind in _CONTAINERS.values() else "record"
            if word == "record" and issubclass(kind, tuple):
                word = "named tuple" if all(type(x) is str for x in keys) else "tuple"
            return [word, *([_write_value(k), _write_tree(w, x)] for k, x in zip(keys, children))]


def _read_tree(r: Reader, entry: Any) -> Tree:
    match entry:
        case ["tensor", position]:
            return Leaf(position)
        case ["number", position]:
            return Item(position)
        case ["size", value]:
            return Size(r.index(value))
        case ["fixed", value]:
            return Fixed(_read_value(value))
    word, *pairs = entry
    keys = tuple(_read_value(key) for key, _ in pairs)
    children = tuple(_read_tree(r, child) for _, child in pairs)
    if word not in _STAND_INS:
        return Branch(_CONTAINERS[word], keys, children)
    kind, joined = _STAND_INS[word]
    join, split = functools.partial(joined, keys), functools.partial(record.entries, keys)
    return Branch(kind, keys, children, join, split)


def _write_value(value: Any) -> Any:
    if value is None or type(value) in (bool, int, str):
        return value
    if type(value) in (float, bytes):
        return [type(value).__name__, value.hex()]
    if type(value) is complex:
        return ["complex", value.real.hex(), value.imag.hex()]
    if type(value) is tuple:
        return ["tuple", *map(_write_value, value)]
    return ["text", repr(value)]


def _read_value(entry: Any) -> Any:
    match entry:
        case ["float", digits]:
            return float.fromhex(digits)
        case ["bytes", digits]:
            return bytes.fromhex(digits)
        case ["complex", real, imaginary]:
            return complex(float.fromhex(real), float.fromhex(imaginary))
        case ["tuple", *items]:
            return tuple(map(_read_value, items))
        case ["text", text]:
            return Spelling(text)
        case [word, *_]:
            raise KeyError(word)
    return entry
