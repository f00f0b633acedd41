"""A whole saved file: each entry point's manifest, which never expires, and its machine code."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from stridewise.compiler.compilation import Compilation
from stridewise.dtypes import Array
from stridewise.errors import InputError
from stridewise.runtime.allocation import allocate
from stridewise.runtime.gpu.arrays import DeviceArray
from stridewise.runtime.report import LayerReport, RoundingReport
from stridewise.saving import container, strict
from stridewise.saving.code import read_cache, write_cache
from stridewise.saving.manifest import read_manifest, write_manifest
from stridewise.saving.mapping import MappedFile
from stridewise.support.release import release
from stridewise.support.version import __version__

UNNAMED = ""
"""The name of the only entry point of a file that holds no module."""


class TaskSection(NamedTuple):
    """What a task adds to a module's file."""

    name: str
    settings: dict[str, Any]
    assets: Mapping[str, bytes]


class Saved(NamedTuple):
    """What a file holds."""

    name: str
    """What errors call the file."""
    writer: str
    entries: dict[str, Compilation]
    task: TaskSection | None


def file_name(path: Any) -> str:
    if not isinstance(path, str | bytes | os.PathLike) or "\0" in os.fsdecode(path):
        raise InputError(f"path must be the name of a file, not {path!r:.80}.")
    return os.fsdecode(path)


def write_entries(
    entries: Mapping[str, Compilation], file: BinaryIO, task: TaskSection | None = None
) -> None:
    data = container.Data()
    with contextlib.ExitStack() as guards:
        for entry in entries.values():
            guards.enter_context(entry.saved.store.unchanged())
        manifests = {name: write_manifest(x.saved, data) for name, x in entries.items()}
        caches = {name: write_cache(x, data) for name, x in entries.items()}
        content = manifests.get(UNNAMED) or {"entries": manifests}
        manifest: dict[str, Any] = {"writer": f"stridewise {__version__}", **content}
        if task:
            manifest["task"] = _write_task(task, data)
        rounding = {name: x.rounding for name, x in entries.items()}
        cache = {"release": release(), "entries": caches, "rounding": rounding}
        container.write(file, data, manifest, cache)


def read_file(path: Any, target: str | None) -> Saved:
    name = file_name(path)
    file = MappedFile(name)
    saved = _read(file.image, name, target, file, {})
    # Nobody else has seen these arrays, so they can stay on a GPU until they are asked for.
    for entry in (x for x in saved.entries.values() if x.executable.takes_device_arrays):
        for state in (x for x in entry.signature.state if type(x.tensor) is np.ndarray):
            state.assign(DeviceArray(state.tensor))
    return saved


def read_bytes(content: bytes, live: Mapping[str, Any]) -> Saved:
    """`live` has, for each entry point, fields of its signature that replace those in the file."""
    image = allocate(len(content))
    image[:] = np.frombuffer(content, np.uint8)
    return _read(image, "The pickled model", None, None, live)


def _read(
    image: Array, name: str, target: str | None, file: MappedFile | None, live: Mapping[str, Any]
) -> Saved:
    unchanged = file.unchanged if file else contextlib.nullcontext
    with strict.well_formed(name), unchanged():
        data, manifest, cache = container.read(image, name)
        with strict.reading(manifest, name, manifest["writer"]) as root:
            writer, manifests = root["writer"], root.get("entries", {UNNAMED: root})
            portables = {key: read_manifest(x, data) for key, x in manifests.items()}
            task = _read_task(root["task"], data) if "task" in root else None
    caches = cache["entries"] if cache and cache["release"] == release() else {}
    states = {x.name: x for entry in portables.values() for x in entry.signature.state}
    entries = {}
    for key, portable in portables.items():
        signature = portable.signature
        if key != UNNAMED:  # The entry points of a module share each buffer of one name.
            signature = replace(signature, state=tuple(states[x.name] for x in signature.state))
        portable = replace(
            portable,
            signature=replace(signature, **live.get(key, {})),
            store=replace(portable.store, unchanged=unchanged),
            options=replace(portable.options, shares_panels=len(portables) > 1),
        )
        code = caches.get(key) if target in (None, portable.target) else None
        if not (compilation := code and read_cache(code, portable, data, file)):
            from stridewise.saving.recompile import recompile  # Only now is the compiler needed.

            compilation = recompile(portable, target)
        if key in caches:
            compilation = replace(compilation, rounding=_read_rounding(*cache["rounding"][key]))
        entries[key] = compilation
    return Saved(name, writer, entries, task)


def _write_task(task: TaskSection, data: container.Data) -> dict[str, Any]:
    spans = {name: data.add(np.frombuffer(x, np.uint8)) for name, x in task.assets.items()}
    return {"name": task.name, "settings": task.settings, "assets": spans}


def _read_task(entry: Any, data: Array) -> TaskSection:
    spans = dict(entry["assets"])
    assets = {name: container.spanned(data, span).tobytes() for name, span in spans.items()}
    return TaskSection(str(entry["name"]), strict.whole(entry["settings"]), assets)


def _read_rounding(layers: Any, calibration_error: float | None) -> RoundingReport:
    rows = (LayerReport(*row) for row in layers)
    return RoundingReport(tuple(x._replace(tied=tuple(x.tied)) for x in rows), calibration_error)
