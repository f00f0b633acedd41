"""A recipe as JSON, with its weights in the data section: the part of a file that never expires."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any, get_args

from stridewise import dtypes
from stridewise.compiler.portable import Layout, Recipe, Store
from stridewise.dtypes import Array
from stridewise.narrowing.policies import Narrow, Policy
from stridewise.runtime.plan import Packed
from stridewise.runtime.report import Case
from stridewise.saving.container import Data, spanned
from stridewise.saving.expressions import Reader, Writer
from stridewise.saving.programs import read_program, write_program
from stridewise.saving.signatures import read_signature, write_signature
from stridewise.support.version import __version__
from stridewise.targets.options import PassOptions
from stridewise.weights.packing import Packing


def write_manifest(recipe: Recipe, data: Data) -> dict[str, Any]:
    w, store = Writer(), recipe.store
    numbers = {key: i for i, key in enumerate(store.layouts)}
    pieces = [
        {
            "span": data.add(content),
            "weights": [numbers[key] for key in sources],
            "packing": packing and {"dtype": packing.dtype.name, "chain": w.chain(packing.chain)},
        }
        for _, content, sources, packing in store.pieces
    ]
    return {
        "writer": f"stridewise {__version__}",
        "target": recipe.target,
        "options": _write_options(recipe.options),
        "weights": [[x.dtype.name, x.shape] for x in store.layouts.values()],
        "pieces": pieces,
        "signature": write_signature(w, data, recipe.outline.signature),
        "program": write_program(w, recipe.outline, numbers),
        **w.tables,
    }


def read_manifest(manifest: Any, data: Array) -> Recipe:
    r = Reader(manifest)
    layouts = [Layout(dtypes.BY_NAME[dtype], tuple(shape)) for dtype, shape in manifest["weights"]]
    pieces = []
    for piece in manifest["pieces"]:
        if packing := piece["packing"]:
            packing = Packing(r.chain(packing["chain"]), dtypes.BY_NAME[packing["dtype"]])
        pieces.append(Packed(0, spanned(data, piece["span"]), tuple(piece["weights"]), packing))
    return Recipe(
        read_program(r, manifest["program"], read_signature(r, data, manifest["signature"])),
        Store(dict(enumerate(layouts)), tuple(pieces)),
        manifest["target"],
        _read_options(manifest["options"]),
    )


def _write_options(options: PassOptions) -> dict[str, Any]:
    """Those that decide what the model computes. The weights are already in their storage type."""
    return {
        "fast_algorithms": bool(options.fast_algorithms),
        "narrow": options.narrow and asdict(options.narrow),
        "ranges": options.ranges,
    }


def _read_narrow(entry: Any) -> Narrow:
    policies = {word: word for word in get_args(Policy)}
    return Narrow(**{case: policies[entry[case]] for case in get_args(Case)})


def _read_options(entry: Any) -> PassOptions:
    return PassOptions(
        fast_algorithms=entry["fast_algorithms"],
        narrow=entry["narrow"] and _read_narrow(entry["narrow"]),
        ranges=tuple((name, low, high) for name, low, high in entry["ranges"]),
    )
