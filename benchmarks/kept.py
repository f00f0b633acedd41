"""Exports and peers' conversions, kept under `build/bench` so that a second run is quick."""

from __future__ import annotations

import shutil
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path

from stridewise import hf
from stridewise.support.release import release

FOLDER = Path(__file__).parents[1] / "build" / "bench"


def kept(name: str, write: Callable[[Path], object]) -> Path:
    """The file or folder that `write` makes. An interrupted one is not kept."""
    if not (path := FOLDER / name).exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
            write(partial := Path(scratch, name))
            shutil.move(partial, path)
    return path


def exported(model: str, task: str, kind: str) -> Path:
    """The model's file in `f32` or `int8`. A change to Stridewise's source replaces it."""
    stem = f"{Path(model).name}-{task}-{kind}"
    name = f"{stem}-{zlib.crc32(release().encode()):08x}.sw"
    for stale in {*FOLDER.glob(f"{stem}-*.sw")} - {FOLDER / name}:
        stale.unlink()
    compute = None if kind == "f32" else kind
    return kept(name, lambda path: hf.export(model, path, task=task, compute=compute))
